// Every page works without this script. It adds live updates, forms that keep their text, and the `/` key.
"use strict";

const REFRESH_MS = 2000;
const edited = new WeakSet(); // forms that hold what a person has typed, or an error that they must see
const sending = new WeakSet();
let pressing = false;
let latestRefresh = 0;
let updatedAt = new Date();

const parse = (text) => new DOMParser().parseFromString(text, "text/html");
// A form's inputs hide its own properties of the same name, so attributes are read as such.
const attribute = (node, name) => (node.nodeType === Node.ELEMENT_NODE ? node.getAttribute(name) : null);
const keyOf = (node) => `${node.nodeName} ${attribute(node, "id") ?? attribute(node, "data-key")}`;
const isOurs = (node) => attribute(node, "data-local") !== null;

// Changes only what differs. So focus, selection, scrolling and typed text stay as they are.
function morph(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  if (fresh.hasAttribute("data-keep")) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || node.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
    else node.removeAttribute(name);
  }
  morphChildren(node, fresh);
}

function morphChildren(parent, fresh) {
  const theirs = (node) => [...node.childNodes].filter((child) => !isOurs(child));
  const spare = Map.groupBy(theirs(parent), keyOf);
  const pairs = theirs(fresh).map((child) => [spare.get(keyOf(child))?.shift(), child]);
  [...spare.values()].flat().forEach(discard);
  let next = parent.firstChild;
  for (const [kept, child] of pairs) {
    while (next && isOurs(next)) next = next.nextSibling;
    if (kept) morph(kept, child);
    if (kept && (kept === next || kept.contains(document.activeElement))) next = kept.nextSibling;
    else parent.insertBefore(kept ?? child, next);
  }
}

// What a form was about has left the page, as when another person has answered a question.
function discard(node) {
  const forms = node.nodeType === Node.ELEMENT_NODE ? [node, ...node.querySelectorAll("form")] : [];
  for (const form of forms.filter((each) => edited.has(each) || sending.has(each))) {
    const focused = form.contains(document.activeElement) && document.activeElement;
    const card = Object.assign(document.createElement("section"), { className: "card left-over" });
    const about = `${attribute(form, "aria-label") ?? "This"} is no longer on this page. What you entered is kept here.`;
    card.append(Object.assign(document.createElement("p"), { textContent: about }), form);
    document.getElementById("left-over").append(card);
    if (focused) focused.focus();
  }
  if (!node.parentElement?.matches(".left-over")) node.remove();
}

function signInLink() {
  return Object.assign(document.createElement("a"), { href: "/", target: "_blank", textContent: "Sign in again" });
}

// Why a request came to nothing, as nodes. A proxy's page or a lost connection has no words of ours.
function reason(response, page) {
  if (response?.status === 401) return ["You are signed out. ", signInLink(), " in a new tab, and go on here."];
  const problem = page?.getElementById("problem");
  if (problem) return [...problem.childNodes];
  return [response?.status === 413 ? "A proxy refuses this much text." : "The gateway does not answer."];
}

async function ask(address, options) {
  try {
    const response = await fetch(address, options);
    const page = parse(await response.text());
    return [response, page];
  } catch {
    return [];
  }
}

// A `whole` refresh also renews the parts that a periodic one leaves alone.
async function refresh(whole) {
  const number = ++latestRefresh;
  const wasProblem = Boolean(document.getElementById("problem"));
  const headers = whole || wasProblem ? {} : { "Reach-Refresh": "1" };
  const [response, page] = await ask(location.href, { headers, signal: AbortSignal.timeout(30000) });
  if (number !== latestRefresh || (pressing && !whole)) return;
  const isCurrent = Boolean(page?.querySelector("main") && (response.ok || wasProblem));
  const stale = document.getElementById("stale");
  if (isCurrent) {
    for (const part of ["header", "main"]) morph(document.querySelector(part), page.querySelector(part));
    document.title = page.title;
    updatedAt = new Date();
  } else {
    stale.replaceChildren(`This is how things stood at ${updatedAt.toISOString().slice(11, 19)} UTC. `, ...reason(response, page));
  }
  stale.hidden = isCurrent;
}

async function keepRefreshing() {
  try {
    if (!document.hidden && !document.body.classList.contains("busy")) await refresh(false);
  } finally {
    setTimeout(keepRefreshing, REFRESH_MS);
  }
}

async function send(form, submitter) {
  const body = new URLSearchParams(new FormData(form, submitter));
  const [response, page] = await ask(attribute(form, "action"), { method: "POST", body, headers: { "Reach-Form": "1" } });
  form.querySelector(".form-error")?.remove();
  const next = response?.ok && response.headers.get("Reach-Location");
  if (!next) {
    const error = Object.assign(document.createElement("p"), { className: "banner bad form-error", role: "alert" });
    error.dataset.local = "";
    error.append(...reason(response, page));
    if (!page?.querySelector("#problem, .door")) error.append(" It may or may not have been done.");
    form.append(error);
    edited.add(form);
  } else if (new URL(next, location).href === location.href) {
    edited.delete(form);
    sending.delete(form);
    form.reset();
    form.closest(".left-over")?.remove();
    await refresh(true);
    document.getElementById("note").scrollIntoView({ block: "nearest" });
  } else {
    location.assign(next);
    await new Promise((resolve) => addEventListener("pageshow", resolve, { once: true }));
  }
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (attribute(form, "method") !== "post" || form.hasAttribute("data-plain")) return;
  event.preventDefault();
  const question = event.submitter?.dataset.confirm;
  // A double click is one wish. Its second half may even land on a button that has taken the first one's place.
  if (sending.has(form) || document.body.classList.contains("busy") || (question && !confirm(question))) return;
  sending.add(form);
  document.body.classList.add("busy");
  try {
    await send(form, event.submitter);
  } finally {
    sending.delete(form);
    document.body.classList.remove("busy");
  }
});

addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());
addEventListener("input", ({ target }) => target.form && attribute(target.form, "method") && edited.add(target.form));
addEventListener("change", (event) => event.target.matches("[data-submit]") && event.target.form.requestSubmit());

// Nothing moves under a pointer that is down.
addEventListener("pointerdown", (event) => (pressing = event.button === 0 && !event.target.matches("select")));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => setTimeout(() => (pressing = false)));

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.querySelector("header input")?.focus();
  }
});

if (document.querySelector("main[data-refresh]")) setTimeout(keepRefreshing, REFRESH_MS / 2);
