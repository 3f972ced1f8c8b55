// The browser's side of every editor. koordui/changes/editors.py describes the requests that it sends.
//
// The form gets the event "editor:previewed" whenever the preview is replaced or removed.

// A draft is what was typed and not yet saved. It is stored in this tab, under the user and the page's URL.
// It has the form's `entries` and a `state`:
// - "typed": the user is still editing.
// - "sent": it was submitted, and the next page will show whether it was saved.
// - "interrupted": the save never arrived, or the user had to sign in again.
// - "pending": it became the change at the URL `change`, which was still in progress and so may yet fail.

const PREFIX = "koordui-draft ";
const user = document.body.dataset.user;
const own = `${PREFIX}${user} `;
const here = () => own + location.pathname + location.search;

const [arrival] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));

const readDraft = (key = here()) => JSON.parse(sessionStorage.getItem(key));
const dropDraft = (key = here()) => sessionStorage.removeItem(key);

/** Returns false if the browser has no room for it. */
function keepDraft(draft, key = here()) {
  try {
    sessionStorage.setItem(key, JSON.stringify(draft));
    return true;
  } catch {
    dropDraft(key);
    return false;
  }
}

for (const key of Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX))) {
  const draft = readDraft(key);
  if (user && !key.startsWith(own)) dropDraft(key);
  else if (draft.state !== "sent") continue;
  // A save was accepted only if it redirected to a page where the user is still signed in.
  else if (!user || !arrival?.redirectCount) keepDraft({ ...draft, state: "interrupted" }, key);
  else if (document.querySelector("#change progress")) keepDraft({ ...draft, state: "pending", change: location.href }, key);
  else dropDraft(key);
}

// No htmx request is ever redirected, except to the sign-in page, which does not belong inside another page.
const signedOut = (xhr, path) => Boolean(xhr.responseURL) && new URL(xhr.responseURL).pathname !== new URL(path, location.href).pathname;
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (signedOut(detail.xhr, detail.requestConfig.path)) detail.shouldSwap = false;
});

const form = document.querySelector("form[data-editor]");
const NOT_KEPT = ["csrfmiddlewaretoken", "confirm", "acknowledged", "propose", "seen", "warned"];
const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const button = (textContent, onclick) => element("button", { type: "button", className: "small", textContent, onclick });

let edited = false;
let unkept = false;
let saving = false;

function notify(tone, heading, text, ...actions) {
  const notice = Object.assign(byId("editor-notice"), { className: `note row ${tone}`, hidden: false });
  const words = element("span");
  words.append(element("strong", { textContent: heading }), ` ${text}`);
  notice.replaceChildren(words, ...actions);
}

function keep(state = "typed") {
  const entries = [...new FormData(form)].filter(([name, value]) => typeof value === "string" && !NOT_KEPT.includes(name));
  edited = true;
  unkept = !keepDraft({ entries, state });
}

function discard() {
  dropDraft();
  edited = unkept = false;
}

function startAgain() {
  discard();
  location.reload();
}

function previewed() {
  byId("save").textContent = byId("problems").querySelector("[name=propose]") ? "Propose" : byId("save").dataset.verb;
  form.dispatchEvent(new Event("editor:previewed"));
}

function signInAgain() {
  if (edited) keep("interrupted");
  location.reload();
}

function showFailure(xhr, path) {
  // These inputs stay, so that the server can still compare a save with the last preview.
  byId("problems").replaceChildren(...byId("problems").querySelectorAll("[name=seen], [name=identities]"));
  for (const slot of [byId("effects"), ...form.querySelectorAll("[id$=-notes]")]) slot.replaceChildren();
  previewed();
  const kept = unkept ? "Copy what you typed before you leave this page." : "What you typed is kept.";
  if (signedOut(xhr, path)) return notify("bad", "Your session has ended.", kept, button("Sign in again", signInAgain));
  const page = new DOMParser().parseFromString(xhr.responseText, "text/html");
  const said = page.querySelector("[data-failure]")?.textContent ?? `koordui returned status ${xhr.status}.`;
  const retry = xhr.status === 403 ? button("Reload", signInAgain) : button("Try again", () => htmx.trigger(document.body, "preview"));
  notify("bad", "The preview failed.", `${xhr.status ? said : "koordui is not responding."} ${kept}`, retry);
}

async function restore(draft) {
  const body = new FormData();
  for (const [name, value] of draft.entries) body.append(name, value);
  body.set("csrfmiddlewaretoken", new FormData(form).get("csrfmiddlewaretoken"));
  body.set("restore", "true");
  form.inert = true;
  const response = await fetch(location.href, { method: "POST", body, headers: { "HX-Request": "true" } }).catch(() => null);
  const page = new DOMParser().parseFromString(response?.ok ? await response.text() : "", "text/html");
  const restored = page.querySelector("form[data-editor]");
  form.inert = false;
  const drop = button("Discard it", startAgain);
  if (!restored) return notify("bad", "Your draft could not be restored.", "It is still kept.", button("Try again", () => restore(draft)), drop);
  form.replaceChildren(...restored.children);
  htmx.process(form);
  previewed();
  keep();
  notify("info", "This is your draft.", "It is not saved yet.", drop);
}

function offer(draft) {
  const actions = [button("Restore it", () => restore(draft)), button("Discard it", () => {
    if (!edited) dropDraft();
    byId("editor-notice").hidden = true;
  })];
  if (draft.state !== "pending") return notify("info", "You have an unsaved draft of this form.", "", ...actions);
  const link = element("a", { href: draft.change, textContent: "See how it ended" });
  notify("info", "Your last change from this form was still in progress.", "What you typed is kept in case it failed.", link, ...actions);
}

function setSaving(now) {
  saving = now;
  byId("save").toggleAttribute("disabled", now);
}

function start() {
  form.addEventListener("input", ({ target }) => {
    // Typing replaces the stored draft, so an offer to restore it no longer holds.
    if (!edited && byId("editor-notice").matches(".info")) byId("editor-notice").hidden = true;
    keep();
    if (!target.closest("#review") || target.closest("end-time, weekly-times")) htmx.trigger(byId("review"), "edited");
  });
  // Adding and removing rows asks for a preview, and fires no input event.
  document.body.addEventListener("preview", () => keep());

  form.addEventListener("htmx:afterSwap", ({ detail }) => {
    if (detail.target.id !== "problems") return;
    if (byId("editor-notice").matches(".bad")) byId("editor-notice").hidden = true;
    previewed();
    // A preview has hidden inputs that belong in the draft.
    if (edited && !saving) keep();
  });
  for (const type of /** @type {const} */ (["htmx:responseError", "htmx:sendError", "htmx:timeout", "htmx:beforeSwap"])) {
    form.addEventListener(type, ({ detail }) => {
      const path = detail.requestConfig.path;
      if (type !== "htmx:beforeSwap" || signedOut(detail.xhr, path)) showFailure(detail.xhr, path);
    });
  }

  form.addEventListener("click", ({ target }) => target.closest("[data-discard]") && discard());
  form.addEventListener("submit", (event) => {
    if (saving) return event.preventDefault();
    if (edited) keep("sent");
    saving = true;
    // This is delayed, because the browser does not post the name of a disabled button.
    setTimeout(() => setSaving(true));
  });
  addEventListener("pageshow", () => setSaving(false));
  // If the user stops the navigation, this page stays, and Save must work again.
  window.navigation?.addEventListener("navigateerror", () => setSaving(false));
  addEventListener("beforeunload", (event) => unkept && !saving && event.preventDefault());

  previewed();
  const draft = readDraft();
  if ("posted" in byId("review").dataset) keep();
  else if (draft?.state === "interrupted" || (draft?.state === "typed" && arrival?.type !== "navigate")) restore(draft);
  else if (draft) offer(draft);
}

if (form && byId("review")) start();
