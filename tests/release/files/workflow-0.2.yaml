workflow: stock.audit
keep_params: true
nodes:
  - {node_id: count, route_key: stock.count}
