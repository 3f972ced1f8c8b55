// What every page has: the theme switch, keyboard shortcuts, menus, and times such as "3 min ago".

const root = document.documentElement;

if (document.body.dataset.cluster) {
  document.cookie = `koordui_cluster=${document.body.dataset.cluster}; path=${document.body.dataset.home}; samesite=lax`;
}

// This page is the response to a POST, or has a more lasting URL. Make a reload or the Back button open that URL.
if ("address" in document.body.dataset) history.replaceState(null, "", document.body.dataset.address || location.href);

document.addEventListener("click", async ({ target }) => {
  for (const menu of document.querySelectorAll("details.menu[open]")) menu.open = menu.contains(target);
  if (target.closest("[data-theme-switch]")) {
    root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
    localStorage.setItem("koordui-theme", root.dataset.theme);
    document.dispatchEvent(new Event("koordui:refreshed"));
  }
  const opener = target.closest("[data-nav-switch]");
  opener?.setAttribute("aria-expanded", String(document.body.classList.toggle("nav-open")));
  const copier = target.closest("[data-copy]");
  if (copier) {
    const source = document.getElementById(copier.dataset.copy);
    getSelection().selectAllChildren(source);
    await navigator.clipboard?.writeText(source.textContent);
    // A selection pauses the page's refreshing. Without a clipboard it stays, so that the user can copy it.
    if (navigator.clipboard) setTimeout(() => getSelection().containsNode(source, true) && getSelection().removeAllRanges(), 1500);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, textarea, select")) {
    event.preventDefault();
    document.querySelector("input#search")?.select();
  }
  if (event.key === "Escape") event.target.closest("details.menu[open]")?.querySelector("summary").click();
});

document.querySelector(".top .search")?.addEventListener("keydown", (event) => {
  const stops = [...event.currentTarget.querySelectorAll("input, #hits a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") event.target.blur();
  if (!step) return;
  event.preventDefault();
  stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
});

/** @type {[fromSeconds: number, secondsInUnit: number, unit: string][]} */
const SPANS = [[86400 * 2, 86400, "days"], [7200, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];

function showAges() {
  for (const time of document.querySelectorAll("time[data-age]")) {
    const seconds = (Date.now() - Date.parse(time.dateTime)) / 1000;
    const [, size, unit] = SPANS.find(([from]) => Math.abs(seconds) >= from);
    const span = `${Math.round(Math.abs(seconds) / size)} ${unit}`;
    const text = Math.abs(seconds) < 5 ? "just now" : seconds > 0 ? `${span} ago` : `in ${span}`;
    if (time.textContent !== text) time.textContent = text;
  }
}

showAges();
setInterval(showAges, 1000);
for (const type of ["koordui:refreshed", "htmx:afterSwap"]) document.addEventListener(type, showAges);
