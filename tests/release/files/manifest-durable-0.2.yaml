name: holder
route_key: stock.hold
handler: release_stock:count
durable: true
