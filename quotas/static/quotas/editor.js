// Rows that come and go, and each message of the preview beside the field that it is about.

const form = document.querySelector("form[data-editor]");

// In a row that names its own resource, the field of an input follows what is typed.
function label(row) {
  const key = row.querySelector("[data-key]").value.trim();
  for (const input of row.querySelectorAll("[data-side]")) {
    input.dataset.field = `${input.dataset.side}.${key}`;
    input.ariaLabel = `${key} ${input.dataset.side.replace("_", " ")}`;
  }
  row.querySelector("[data-remove]").ariaLabel = `Remove ${key}`;
}

function showNotes() {
  const notes = JSON.parse(document.getElementById("field-notes").textContent);
  form.querySelectorAll("[data-noted]").forEach((group, index) => {
    if (group.querySelector("[data-key]")) label(group);
    const slot = group.querySelector("[data-notes]");
    slot.id = `notes-${index}`;
    slot.replaceChildren();
    for (const input of group.querySelectorAll("[data-field]")) {
      const own = notes.filter(({ field, quota }) => field === input.dataset.field && quota === (group.dataset.quota ?? quota));
      const invalid = own.some(({ tone }) => tone === "bad");
      input.ariaInvalid = invalid;
      input.setAttribute("aria-describedby", slot.id);
      for (const { tone, message } of own.filter(({ tone }) => !invalid || tone === "bad").slice(0, 3)) {
        slot.append(Object.assign(document.createElement("p"), { className: tone, textContent: message }));
      }
    }
  });
}

function markEdits() {
  for (const input of form.querySelectorAll("[data-was]")) {
    const edited = input.classList.toggle("edited", input.value.trim() !== input.dataset.was);
    input.title = edited ? `Was ${input.dataset.was || "not set"}` : "";
  }
}

form.addEventListener("click", ({ target }) => {
  const table = target.closest("[data-add]")?.dataset.add;
  if (table) {
    document.getElementById(table).append(document.getElementById(`${table}-row`).content.cloneNode(true));
    document.querySelector(`#${table} tbody:last-child input`).focus();
  }
  const row = target.closest("[data-remove]")?.closest("tbody");
  if (row) {
    row.closest("section").querySelector("[data-add]").focus();
    row.remove();
    document.body.dispatchEvent(new Event("preview"));
  }
});

form.addEventListener("input", markEdits);
form.addEventListener("htmx:afterSwap", showNotes);
markEdits();
showNotes();
