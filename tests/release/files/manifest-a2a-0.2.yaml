name: partner
route_key: partner.ask
a2a: ${PARTNER_URL}
skill: help
