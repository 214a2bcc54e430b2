workflow: stock.order
durable: true
nodes:
  - node_id: hold
    route_key: stock.hold
    undo:
      route_key: stock.release
      input_from: {article: payload.sku}
  - node_id: buyer
    wait: approval
    after: hold
    question:
      text: Order more?
      sku: payload.sku
    schema:
      ok: {type: boolean, required: true}
    timeout_ms: 86400000
  - node_id: pause
    sleep_ms: 3600000
    after: buyer
  - node_id: supplier
    after: pause
    wait:
      name: delivery
      question: Has it come?
      schema: {type: integer}
      timeout_ms: 7200000
