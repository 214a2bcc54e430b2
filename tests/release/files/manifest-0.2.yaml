name: counter
route_key: stock.count
handler: release_stock:count
isolate: true
keep_params: true
