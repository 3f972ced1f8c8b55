// Keeps a page current without moving it under the reader.
//
// An element with an id and `data-live` is refreshed in place from the page's own URL: whenever the cluster's figures
// were computed anew or, with `data-live="always"`, at every beat. Links with `data-swap` and forms with `data-filter`
// change the URL and refresh the same way. Inside, rows keep their identity by `id`, and `data-keep` is left alone.

const BEAT_MS = 1500;
const QUIET_BEATS = 20;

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
    const twin = child.id ? named.get(child.id) : next?.id ? null : next;
    const kept = twin?.nodeName === child.nodeName ? twin : child;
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

let latest = 0;
const editor = document.querySelector("form[data-editor]");

// What was typed into a form waits in this tab while its author signs in again. An editor keeps a draft of its own.
const TYPED = "koordui-typed";
const place = `${document.body.dataset.user} ${location.pathname}`;
const FIELDS = "form:is([method=post], [hx-post]):not([data-editor]) :is(textarea, input)";
const fields = () => /** @type {(HTMLInputElement | HTMLTextAreaElement)[]} */ ([...document.querySelectorAll(FIELDS)]);
const typed = () => fields().filter((field) => /^text/.test(field.type) && field.value !== field.defaultValue);
const keyOf = (field) => `${field.name} ${field.id} ${field.ariaLabel}`;
const left = JSON.parse(sessionStorage.getItem(TYPED));

if (document.body.dataset.user) {
  sessionStorage.removeItem(TYPED);
  if (left?.signedOut && left.place === place) {
    for (const field of fields()) if (keyOf(field) in left.values) field.value = left.values[keyOf(field)];
  }
  addEventListener("pagehide", () => {
    const values = Object.fromEntries(typed().map((field) => [keyOf(field), field.value]));
    if (typed().length) sessionStorage.setItem(TYPED, JSON.stringify({ place, values }));
  });
} else if (left) sessionStorage.setItem(TYPED, JSON.stringify({ ...left, signedOut: true }));

async function pull(url, wanted = () => true) {
  const response = await fetch(url, { redirect: "manual" });
  const signedOut = response.type === "opaqueredirect";
  // Reloading leads to the sign-in. Someone who is filling in a form is told instead, and goes there when they choose.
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
  const mine = ++latest;
  await pull(location.href, () => mine === latest);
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
let quiet = 0;

async function beat() {
  if (!document.hidden) {
    try {
      await pull(status.dataset.url);
      const region = document.querySelector("main [data-live]");
      const due = status.dataset.generation !== seen || ++quiet > QUIET_BEATS;
      const busy = !getSelection().isCollapsed || editor?.querySelector("#save:disabled");
      if (region && (due || document.querySelector('[data-live="always"]')) && !busy) {
        [seen, quiet] = [status.dataset.generation, 0];
        await refresh();
      }
      document.getElementById("offline").hidden = true;
    } catch {
      document.getElementById("offline").hidden = false;
    }
  }
  setTimeout(beat, BEAT_MS);
}

if (status) setTimeout(beat, BEAT_MS);
