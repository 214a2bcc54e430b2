workflow: stock.report
group_by: payload.sku
per_group: 3
budgets:
  reports: {requests: 100/d, items: 1000/d}
spend:
  budget: reports
  estimate: {items: 50}
  settle: {items: [first.left, second.left]}
schedules:
  - {params: {sku: tea}, cron: "@daily", timezone: Asia/Shanghai, overlap: true, catch_up: 2h}
  - {capability: stock.recount, name: spot-check, params: {sku: pot}, every: 86400}
nodes:
  - {node_id: first, route_key: stock.recount}
  - {node_id: second, route_key: stock.recount, input_from: {sku: payload.sku, shelf: {value: 4}}}
