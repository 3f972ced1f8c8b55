// Refreshes parts of a page in place, so that the reader keeps their scroll position and focus.
//
// An element with an id and `data-live` is fetched again from the page's own URL whenever the cluster's generation
// changes or, with `data-live="always"`, at every poll. Links with `data-swap` and forms with `data-filter` change the
// URL and refresh in the same way. Old and new rows are matched by `id`, and an element with `data-keep` is left alone.

const POLL_MS = 1500;
const MAX_POLLS_WITHOUT_REFRESH = 20;

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  if (old.tagName === "DETAILS") fresh.open = old.open;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !wanted.has(child.id)) child.remove();
  const named = new Map([...old.children].map((child) => [child.id, child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? named.get(child.id) : next?.id ? null : next;
    const kept = match?.nodeName === child.nodeName ? match : child;
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept, next);
    if (kept !== child) morph(kept, child);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

let latestRequest = 0;
const editor = document.querySelector("form[data-editor]");

// Text typed into a form is kept in this tab while the user signs in again. Editors keep their own drafts.
const TYPED = "koordui-typed";
const place = `${document.body.dataset.user} ${location.pathname}`;
const FIELDS = "form:is([method=post], [hx-post]):not([data-editor]) :is(textarea, input)";
const fields = () => /** @type {(HTMLInputElement | HTMLTextAreaElement)[]} */ ([...document.querySelectorAll(FIELDS)]);
const typed = () => fields().filter((field) => /^text/.test(field.type) && field.value !== field.defaultValue);
const keyOf = (field) => `${field.name} ${field.id} ${field.ariaLabel}`;
const saved = JSON.parse(sessionStorage.getItem(TYPED));

if (document.body.dataset.user) {
  sessionStorage.removeItem(TYPED);
  if (saved?.signedOut && saved.place === place) {
    for (const field of fields()) if (keyOf(field) in saved.values) field.value = saved.values[keyOf(field)];
  }
  addEventListener("pagehide", () => {
    const values = Object.fromEntries(typed().map((field) => [keyOf(field), field.value]));
    if (typed().length) sessionStorage.setItem(TYPED, JSON.stringify({ place, values }));
  });
} else if (saved) sessionStorage.setItem(TYPED, JSON.stringify({ ...saved, signedOut: true }));

async function fetchAndMorph(url, wanted = () => true) {
  const response = await fetch(url, { redirect: "manual" });
  const signedOut = response.type === "opaqueredirect";
  // Reloading leads to the sign-in page. A user who is filling in a form sees a banner instead, and loses nothing.
  if (signedOut && !editor && !typed().length) return location.reload();
  if (response.status >= 500 || signedOut) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // An error page must not take the place of what was typed.
  if (!wanted() || (editor && !response.ok)) return;
  for (const old of document.querySelectorAll(response.ok ? "[data-live]" : "main")) {
    const fresh = page.getElementById(old.id);
    if (fresh) morph(old, fresh);
  }
  document.dispatchEvent(new Event("koordui:refreshed"));
}

async function refresh() {
  const request = ++latestRequest;
  await fetchAndMorph(location.href, () => request === latestRequest);
}

function visit(url, how = "pushState") {
  history[how](null, "", url);
  refresh().catch(() => location.reload());
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-swap]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(link.href);
});

let typing;
for (const type of ["input", "submit"]) {
  document.addEventListener(type, (event) => {
    const form = /** @type {HTMLInputElement} */ (event.target).form ?? event.target.closest("form");
    if (!form?.matches("form[data-filter]")) return;
    event.preventDefault();
    const url = new URL(location.href);
    url.searchParams.delete("page");
    for (const field of form.elements) url.searchParams.delete(field.getAttribute("name"));
    for (const [name, value] of new FormData(form)) if (value) url.searchParams.append(name, String(value));
    clearTimeout(typing);
    typing = setTimeout(() => visit(url, "replaceState"), 150);
  });
}

let shown = location.search;
document.addEventListener("koordui:refreshed", () => (shown = location.search));
addEventListener("popstate", () => shown === location.search || location.reload());

const status = document.getElementById("status");
let seen = status?.dataset.generation;
let idlePolls = 0;

async function poll() {
  if (!document.hidden) {
    try {
      await fetchAndMorph(status.dataset.url);
      const region = document.querySelector("main [data-live]");
      const due = status.dataset.generation !== seen || ++idlePolls > MAX_POLLS_WITHOUT_REFRESH;
      const busy = !getSelection().isCollapsed || editor?.querySelector("#save:disabled");
      if (region && (due || document.querySelector('[data-live="always"]')) && !busy) {
        [seen, idlePolls] = [status.dataset.generation, 0];
        await refresh();
      }
      document.getElementById("offline").hidden = true;
    } catch {
      document.getElementById("offline").hidden = false;
    }
  }
  setTimeout(poll, POLL_MS);
}

if (status) setTimeout(poll, POLL_MS);
