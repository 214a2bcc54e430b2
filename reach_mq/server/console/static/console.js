// Every page works without this script. It adds live updates, confirmations and the `/` key.
"use strict";

const REFRESH_MS = 2000;
const shown = new Map(); // what the server last sent for each live region
let pressing = false;

// A region is left alone while someone types, selects or clicks in it.
function inUse(region) {
  const selection = getSelection();
  return (
    pressing ||
    (region.contains(document.activeElement) && document.activeElement.matches("input, :focus-visible")) ||
    (!selection.isCollapsed && selection.containsNode(region, true)) ||
    [...region.querySelectorAll("input")].some((input) => input.value !== input.defaultValue)
  );
}

function replace(region, fresh) {
  const scrollers = () => [...region.querySelectorAll(".card, pre")];
  const places = scrollers().map((element) => [element.scrollLeft, element.scrollTop]);
  shown.set(region.id, fresh.innerHTML);
  region.replaceChildren(...fresh.childNodes);
  scrollers().forEach((element, index) => places[index] && element.scrollTo(...places[index]));
}

async function refresh() {
  if (!document.hidden) {
    let stale = false;
    try {
      const response = await fetch(location.href, { headers: { "Reach-Refresh": "1" }, signal: AbortSignal.timeout(30000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      stale = !response.ok;
      for (const region of document.querySelectorAll("[data-live]")) {
        const fresh = page.getElementById(region.id);
        if (fresh && fresh.innerHTML !== shown.get(region.id) && !inUse(region)) replace(region, fresh);
      }
    } catch {
      stale = true;
    }
    document.getElementById("stale").hidden = !stale;
  }
  setTimeout(refresh, REFRESH_MS);
}

if (document.querySelector("main[data-refresh] [data-live]:not(#outage)")) setTimeout(refresh, REFRESH_MS / 2);

addEventListener("pointerdown", (event) => (pressing = event.button === 0));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => setTimeout(() => (pressing = false)));

addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

addEventListener("change", (event) => event.target.matches("[data-submit]") && event.target.form.requestSubmit());

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.querySelector("header input")?.focus();
  }
});
