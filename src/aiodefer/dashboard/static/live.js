// Every page works without this. It adds the reader's time zone, a theme switch, and a refresh
// that changes only what differs, so that focus, scrolling and open details stay as they are.
"use strict";

const PATIENCE = 30_000;
// Rows must not move under a pointer that is on its way to a button.
const AIMING = 1500;

const root = document.documentElement;
const format = (options) => new Intl.DateTimeFormat(undefined, options);
const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const full = { month: "short", day: "numeric", ...clock, second: "2-digit" };
const forms = {
  clock: format(clock),
  full: format(full),
  year: format({ year: "numeric", ...full }),
};

// A browser may forbid storage.
function stored(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(`aiodefer-${name}`, value);
    return localStorage.getItem(`aiodefer-${name}`);
  } catch {
    return null;
  }
}

function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const isFar = date.getFullYear() !== new Date().getFullYear() && time.dataset.form === "full";
    time.textContent = forms[isFar ? "year" : time.dataset.form].format(date);
    time.title = time.dateTime;
  }
  for (const title of part.querySelectorAll("[data-at]")) {
    title.textContent = `${forms.clock.format(new Date(title.dataset.at))}: ${title.textContent}`;
  }
  for (const zone of part.querySelectorAll("[data-zone]")) {
    zone.textContent = forms.clock.resolvedOptions().timeZone;
  }
}

// Where a button leads is part of what it is: a focused button must never turn into another.
function identity(node) {
  const target = node.matches?.("a.button") ? "href" : "action";
  const own = node.getAttribute?.("id") ?? node.getAttribute?.(target) ?? "";
  return `${node.nodeName} ${own}`;
}

// An open attempt stays while it is on the screen, even if newer ones have pushed it off the list.
function isBeingRead(node) {
  if (!node.matches?.("details[open]")) return false;
  const { top, bottom } = node.getBoundingClientRect();
  return node.contains(document.activeElement) || (bottom > 0 && top < innerHeight);
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "tabindex" && old === document.activeElement) continue;
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }

  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(identity(child))) spare.set(identity(child), []);
    spare.get(identity(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const twin = spare.get(identity(child))?.shift();
    if (twin) morph(twin, child);
    return twin ?? child;
  });
  for (const child of [...spare.values()].flat()) {
    if (!isBeingRead(child)) child.remove();
  }
  children.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

// A row that moves loses its focus, and the browser's own scroll anchor with it. The median shift
// is that of the page, and not of the one job that has gone elsewhere.
function keepingPlace(main, change) {
  const focused = document.activeElement;
  const top = (part) => part.getBoundingClientRect().top;
  const seen = [...main.querySelectorAll("[id]")]
    .map((part) => [part, top(part)])
    .filter(([, before]) => before >= 0 && before < innerHeight);
  const around = [];
  for (let part = focused; part; part = part.parentElement) around.push(part);
  change();
  // If the focused part is gone, the focus goes to what held it, and not to another button.
  const heir = around.find((part) => part.isConnected);
  if (heir !== focused && heir.tabIndex < 0) heir.tabIndex = -1;
  if (heir !== document.activeElement) heir.focus({ preventScroll: true });
  const shifts = seen.filter(([part]) => part.isConnected).map(([part, was]) => top(part) - was);
  shifts.sort((a, b) => a - b);
  if (scrollY > 0 && shifts.length) scrollBy(0, shifts[shifts.length >> 1]);
}

function keepRefreshing(main, toggle) {
  const outage = document.getElementById("outage");
  let shownAt = new Date();
  let title = document.title;
  let aimedAt = -Infinity;
  const isOn = () => toggle.getAttribute("aria-pressed") === "true";
  let lastReport = [""];
  const isFrozen = () => !isOn() || !getSelection().isCollapsed;
  const isAiming = () => performance.now() - aimedAt < AIMING;

  function showWhetherFrozen() {
    const word = isFrozen() ? "Frozen" : "Live";
    if (toggle.textContent !== word) toggle.textContent = word;
    toggle.title = isOn() && isFrozen() ? "Frozen while text is selected" : "Refresh by itself";
    toggle.classList.toggle("waiting", isFrozen() || isAiming());
    // The page about an outage promises to come back by itself.
    document.querySelector("#trouble > p")?.toggleAttribute("hidden", isFrozen());
    report(...lastReport);
  }

  // Only what differs is written, or a screen reader would announce it at each try.
  function report(trouble, error = "") {
    lastReport = [trouble, error];
    const doing = isFrozen() ? "is frozen" : "keeps trying";
    const age = `This page ${doing}. What you see is from ${forms.full.format(shownAt)}.`;
    for (const [name, text] of Object.entries({ strong: trouble, span: age, pre: error })) {
      const part = outage.querySelector(name);
      if (part.textContent !== text) part.textContent = text;
    }
    outage.querySelector("details").hidden = !error;
    outage.hidden = !trouble;
    main.classList.toggle("stale", Boolean(trouble));
    document.title = trouble ? `(stale) ${title}` : title;
  }

  async function refresh() {
    const signal = AbortSignal.timeout(PATIENCE);
    const response = await fetch(location.href, { signal, redirect: "manual" });
    if (response.type === "opaqueredirect") {
      return report("The server leads elsewhere, perhaps to a login. Reload to follow it.");
    }
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.querySelector("main[data-refresh]");
    const trouble = page.getElementById("trouble-text");
    if (!fresh) {
      report(`The server answered ${response.status} with another page. Reload to see it.`);
    } else if (trouble && !document.getElementById("trouble")) {
      report("The database cannot be used.", trouble.textContent);
    } else {
      report("");
      showWhetherFrozen();
      if (isFrozen() || isAiming()) return;
      localize(fresh);
      keepingPlace(main, () => morph(main, fresh));
      document.title = title = page.title;
      shownAt = new Date();
    }
  }

  async function turn() {
    if (isOn() && !document.hidden) {
      await refresh().catch(() => report("The server does not answer."));
    }
    setTimeout(turn, Number(main.dataset.refresh));
  }

  main.addEventListener("pointermove", (event) => {
    if (event.target.closest(".actions")) aimedAt = performance.now();
  });
  toggle.addEventListener("click", () => {
    toggle.setAttribute("aria-pressed", String(!isOn()));
    showWhetherFrozen();
  });
  document.addEventListener("selectionchange", showWhetherFrozen);
  toggle.hidden = false;
  setTimeout(turn, Number(main.dataset.refresh));
}

// After a button, the page comes back with news in its address, and as far down as it was.
function returnFromChange() {
  const address = new URL(location.href);
  if (!address.searchParams.has("done")) return;
  for (const name of ["done", "changed", "left"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
  scrollTo(0, Number(stored("scroll")));
  setTimeout(() => document.getElementById("news")?.remove(), 10_000);
}

if (stored("theme")) root.dataset.theme = stored("theme");

// The second half of a double click could reach another process, or a button of the next page.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".actions")) event.preventDefault();
});

document.addEventListener("DOMContentLoaded", () => {
  const main = document.getElementById("main");
  const theme = document.getElementById("theme");
  localize(main);
  returnFromChange();
  theme.hidden = false;
  theme.addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    stored("theme", root.dataset.theme === system ? "" : root.dataset.theme);
  });
  if (main.dataset.refresh) {
    main.addEventListener("click", () => stored("scroll", scrollY));
    keepRefreshing(main, document.getElementById("live"));
  }
});
