// What makes the open page hard to read, as a list of sentences.
() => {
  const faults = [];
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (...layers) => {
    for (const colour of layers) {
      pen.fillStyle = colour;
      pen.fillRect(0, 0, 1, 1);
    }
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const grounds = (element) => (element ? [...grounds(element.parentElement), getComputedStyle(element).backgroundColor] : []);
  const frameOf = (element) => element.closest(".node, .lane")?.querySelector("rect");
  const overlap = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  const within = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;

  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  const shown = [...document.body.querySelectorAll("*")].filter((each) => each.checkVisibility() && each.getClientRects().length);
  for (const element of shown.filter((each) => hasText(each) || each.matches("input, select"))) {
    const isDrawn = element instanceof SVGElement;
    const style = getComputedStyle(element);
    const below = [...grounds(element), ...(frameOf(element) ? [getComputedStyle(frameOf(element)).fill] : [])];
    const [dark, light] = [luminance(...below), luminance(isDrawn ? style.fill : style.color)].sort((a, b) => a - b);
    const name = `"${(element.textContent || element.name).trim().slice(0, 40)}"`;
    if ((light + 0.05) / (dark + 0.05) < 4.5) faults.push(`${name} has too little contrast`);
    const box = element.getBoundingClientRect();
    if (!isDrawn && (box.right > innerWidth || box.left < 0)) faults.push(`${name} is out of sight`);
    const frame = isDrawn && (frameOf(element) ?? element.closest("svg"));
    if (frame && !within(box, frame.getBoundingClientRect())) faults.push(`${name} leaves its frame`);
  }
  for (const drawing of document.querySelectorAll("svg.graph, svg.sequence")) {
    const labels = [...drawing.querySelectorAll("text")].map((each) => [each.textContent, each.getBoundingClientRect()]);
    labels.forEach(([text, box], index) => {
      for (const [other, its] of labels.slice(0, index)) if (overlap(box, its)) faults.push(`"${text}" overlaps "${other}"`);
    });
  }
  for (const card of document.querySelectorAll(".card:not(:has(svg.graph, svg.sequence))")) {
    if (card.scrollWidth > card.clientWidth) faults.push(`the card "${card.textContent.trim().slice(0, 30)}" scrolls sideways`);
  }
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  return faults;
}
