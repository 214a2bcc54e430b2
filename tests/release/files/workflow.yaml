workflow: orders.fulfil
version: 1.10
description: Checks an order and packs its lines.
examples: [send my order]
text_param: note
timeout_ms: 60000
concurrency: 8
rate: 600/s
input_schema:
  order: {type: object, required: true}
  note: {type: string, default: none}
output_schema:
  type: object
  properties: {packed: {type: array}}
nodes:
  - node_id: check
    route_key: orders.check
    input_from:
      id: payload.order.id
      first: payload.order.lines[0].sku
      country: payload.order.country
      coupon: {ref: payload.order.coupon, default: none}
      channel: {value: web}
      pin: payload.order.pin
    transform:
      country: {no: Norway}
    allow_fields: [id, first, country, coupon, channel]
    mask: cards.*.number
    stop_if: {ref: check.output.fraud, equals: true, code: FRAUD, message: The order looks false.}
    idempotency_key: payload.order.id
    timeout_ms: 30000
    priority: 8
  - node_id: pack
    route_key: orders.pack
    for_each: payload.order.lines
    condition:
      all:
        - {ref: check.output.total, gt: 0, gte: 10, lt: 100, lte: 10}
        - {ref: payload.order.country, in: [no, se], not_in: [dk], not_equals: fi}
        - any:
            - {ref: payload.order.coupon, exists: true}
            - not: {ref: payload.note, equals: hold}
  - node_id: gift
    route_key: orders.pack
    condition: {ref: payload.order.gift, exists: true}
  - node_id: notify
    route_key: orders.notify
    after: pack
    input_from: payload.order.id
    on_error: skip
output:
  packed: pack.output
  cards: check.output.cards
  gift: {ref: gift.output, default: none}
