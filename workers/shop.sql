-- An imaginary shop. shop.py runs this at each start; rows that exist are left alone.
CREATE TABLE IF NOT EXISTS products (sku TEXT PRIMARY KEY, en TEXT, zh TEXT, price_fen INTEGER);
CREATE TABLE IF NOT EXISTS orders (
    order_id TEXT PRIMARY KEY, sku TEXT REFERENCES products, quantity INTEGER,
    days_since_delivery INTEGER,  -- NULL while the parcel is on its way
    location TEXT, phone TEXT, address TEXT
);
CREATE TABLE IF NOT EXISTS refunds (
    refund_id INTEGER PRIMARY KEY, order_id TEXT UNIQUE REFERENCES orders, amount_fen INTEGER
);
CREATE TABLE IF NOT EXISTS pickups (order_id TEXT PRIMARY KEY REFERENCES orders);

INSERT OR IGNORE INTO products VALUES
    ('K1', 'kettle', '水壶', 12900),
    ('H1', 'headphones', '耳机', 39900),
    ('L1', 'lamp', '台灯', 8950),
    ('B1', 'backpack', '背包', 21900);

INSERT OR IGNORE INTO orders VALUES
    ('A1001', 'K1', 1, 3, 'Hangzhou 杭州', '555-0101', '1 Example Road, Hangzhou'),
    ('A1002', 'H1', 1, 12, 'Chengdu 成都', '555-0102', '成都市示例路 2 号'),
    ('A1003', 'L1', 2, NULL, 'Wuhan 武汉', '555-0103', '3 Example Road, Xiamen'),
    ('A1004', 'B1', 1, 45, 'Beijing 北京', '555-0104', '北京市示例路 4 号'),
    ('A1005', 'L1', 3, 30, 'Suzhou 苏州', '555-0105', '5 Example Road, Suzhou'),
    ('A1006', 'H1', 2, 5, 'Nanjing 南京', '555-0106', '6 Example Road, Nanjing');
