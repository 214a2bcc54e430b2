# The questions of an imaginary shop, searched by faq.py.
- id: returns
  en:
    question: How do I return an item and get a refund?
    answer: You can return any item within 30 days of delivery. Pack it up and we collect it for free.
  zh:
    question: 怎么退货退款？
    answer: 签收后 30 天内都可以退货。请把商品包装好，我们免费上门取件。
- id: refund-time
  en:
    question: How long does a refund take to reach my account?
    answer: The money goes back the way you paid, within five working days.
  zh:
    question: 退款多久到账？
    answer: 款项按原支付方式退回，五个工作日内到账。
- id: damaged
  en:
    question: My item arrived broken or damaged. What now?
    answer: Keep the packaging and send us a photo. We replace the item or refund it in full.
  zh:
    question: 收到的商品坏了或有破损怎么办？
    answer: 请保留包装并拍照发给我们，可以换新或全额退款。
- id: tracking
  en:
    question: Where is my parcel and how do I track it?
    answer: Give us the order number and we tell you where the carrier last scanned it.
  zh:
    question: 我的快递到哪了，怎么查物流？
    answer: 告诉我们订单号，就能查到包裹的最新位置。
- id: delivery
  en:
    question: How long does delivery take, and what does shipping cost?
    answer: Orders ship within two days and arrive in three to five. Shipping is free from 99 yuan.
  zh:
    question: 多久发货，运费多少？
    answer: 下单后两天内发货，三到五天送达。满 99 元包邮。
- id: cancel
  en:
    question: Can I cancel an order?
    answer: Yes, at no cost, until it leaves the warehouse.
  zh:
    question: 可以取消订单吗？
    answer: 商品出库前可以免费取消。
- id: address
  en:
    question: Can I change the delivery address?
    answer: Edit it on the order page before the order ships. After that, ask the carrier.
  zh:
    question: 可以修改收货地址吗？
    answer: 发货前可在订单页面修改，发货后请联系快递公司。
- id: warranty
  en:
    question: What does the warranty cover, and how do I get a repair?
    answer: Electrical goods are repaired for free for two years, unless they were dropped or got wet.
  zh:
    question: 保修期多长，怎么维修？
    answer: 电器类商品两年内免费维修，摔坏或进水除外。
- id: invoice
  en:
    question: How do I get an invoice or receipt?
    answer: Download it from the order page once you have paid.
  zh:
    question: 怎么开发票？
    answer: 付款后可在订单页面下载电子发票。
- id: payment
  en:
    question: Which payment methods can I use?
    answer: You can pay by credit card, debit card, Alipay or WeChat Pay.
  zh:
    question: 支持哪些付款方式？
    answer: 支持信用卡、借记卡、支付宝和微信支付。
- id: price-drop
  en:
    question: The price dropped after I bought. Do I get the difference?
    answer: Yes, if it drops within seven days of your purchase.
  zh:
    question: 刚买完就降价了，能补差价吗？
    answer: 购买后七天内降价，可以申请补差价。
- id: password
  en:
    question: I forgot my password. How do I reset it?
    answer: Choose "Forgot password" on the sign-in page and we send you a code.
  zh:
    question: 忘记密码了，怎么重置？
    answer: 在登录页面点击“忘记密码”，我们会发送验证码。
