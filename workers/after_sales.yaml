# Run with: reach worker workers.desk workers.shop workers.faq workers/after_sales.yaml
workflow: desk.after_sales
version: 1.0.0
description: Handles a customer's message from start to end, and pays a refund that is due.
# Of each call. The wait for an approval does not count.
timeout_ms: 60000
# It pays money, so it is only ever called by name, never by routing's guess.
text_param: false
input_schema:
  message: {type: string, required: true}

nodes:
  - node_id: intent
    route_key: desk.intent
    input_from: payload.message

  # Waits for nothing, so it runs beside `intent` and `order`. The desk can answer without it.
  - node_id: faq
    route_key: faq.search
    input_from: {query: payload.message, limit: {value: 1}}
    timeout_ms: 10000
    on_error: skip

  - node_id: order
    route_key: order.lookup
    condition:
      all:
        - {ref: intent.output.topic, in: [return, track]}
        - {ref: intent.output.order_id, not_equals: null}
    input_from: intent.output.order_id
    mask: [order.phone, order.address]
    stop_if: {ref: order.output.found, equals: false, code: ORDER_NOT_FOUND, message: There is no such order.}

  - node_id: prices
    route_key: product.prices
    condition: {ref: intent.output.topic, equals: price}
    input_from: {mentioned_in: payload.message}

  # It does not get the message either, in which customers write their phone and address themselves.
  - node_id: solution
    route_key: desk.solution
    input_from:
      topic: intent.output.topic
      language: intent.output.language
      order: {ref: order.output.order, default: null}
      prices: {ref: prices.output.prices, default: null}
      advice: {ref: faq.output.articles.0.answer, default: null}
    allow_fields:
      [topic, language, prices, advice, order.product, order.amount_fen, order.days_since_delivery, order.location]

  # If the run then fails, as when the refund is declined, the courier is called off.
  - node_id: pickup
    route_key: order.book_pickup
    condition: {ref: solution.output.action, equals: refund}
    input_from: intent.output.order_id
    undo: {route_key: order.cancel_pickup, input_from: intent.output.order_id}

  # Above ¥500 a person decides, within three days: reach signal TASK_ID approval ok=true
  - node_id: approval
    wait: approval
    after: pickup
    condition: {ref: solution.output.refund_fen, gt: 50000}
    question:
      text: Refund this order?
      order_id: intent.output.order_id
      amount_fen: solution.output.refund_fen
    schema:
      ok: {type: boolean, required: true}
    timeout_ms: 259200000
    stop_if: {ref: approval.output.ok, equals: false, code: REFUND_DECLINED, message: The refund was declined.}

  - node_id: refund
    route_key: order.refund
    after: approval
    condition: {ref: solution.output.action, equals: refund}
    input_from: {order_id: intent.output.order_id, amount_fen: solution.output.refund_fen}
    # One refund for an order, however often the customer writes.
    idempotency_key: [intent.output.order_id]

output:
  topic: intent.output.topic
  action: solution.output.action
  answer: solution.output.text
  refund: {ref: refund.output, default: null}
