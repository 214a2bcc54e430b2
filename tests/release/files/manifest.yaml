name: stock
version: 2.10
weight: 30
standby: true
calls: [orders.*]
retries: 2
timeout_ms: 5000
capabilities:
  - route_key: [stock.count, stock.level]
    description: Counts what is on the shelf.
    examples: [how many are left]
    text_param: sku
    handler: release_stock:count
    input_schema:
      sku: {type: string, required: true, description: The article., min_length: 2, max_length: 8, pattern: "^[a-z]+$"}
      shelf: {type: integer, default: 3, minimum: 1, maximum: 9}
      country: {type: string, enum: [no, se]}
    output_schema:
      type: object
      properties: {left: {type: integer}}
    backoff_ms: [100, 2000]
    concurrency: 4
    rate: 600/min
    preferred: true
  - route_key: stock.reserve
    text_param: false
    endpoint: ${STOCK_URL}/reserve
    headers:
      Authorization: Bearer ${STOCK_TOKEN}
    repeatable: false
    retries: 0
    backoff_ms: 250
