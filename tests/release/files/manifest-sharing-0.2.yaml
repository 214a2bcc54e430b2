name: counter
handler: release_stock:count
budgets:
  scanner: {requests: 2/min, items: null}
capabilities:
  - route_key: stock.count
    group_by: sku
    per_group: 2
    spend:
      budget: scanner
      estimate: {items: 10}
      settle: {items: left}
  - route_key: stock.recount
schedules:
  - capability: stock.recount
    name: nightly
    params: {sku: tea, country: no}
    cron: 30 2 * * *
    timezone: Europe/Oslo
    overlap: true
    catch_up: 600
  - {capability: stock.recount, params: {sku: cup}, every: 12h}
