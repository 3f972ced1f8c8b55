// For the quota editors: adds and removes rows, reads the chosen file, and shows each message beside its field.

const form = document.querySelector("form[data-editor]");

// If a row has an input for its resource's name, this names the row's other inputs after what is typed there.
function label(row) {
  const key = row.querySelector("[data-key]").value.trim();
  for (const input of row.querySelectorAll("[data-side]")) {
    const section = row.querySelector("select")?.value;
    input.dataset.field = `${section ?? input.dataset.side}.${key}`;
    if (!section) input.ariaLabel = `${key} ${input.dataset.side.replace("_", " ")}`;
  }
  row.querySelector("[data-remove]").ariaLabel = `Remove ${key}`;
}

function showNotes() {
  const notes = JSON.parse(document.getElementById("field-notes")?.textContent ?? "[]");
  form.querySelectorAll("[data-noted]").forEach((group, index) => {
    if (group.querySelector("[data-key]")) label(group);
    const slot = group.querySelector("[data-notes]");
    slot.id = `notes-${index}`;
    slot.replaceChildren();
    for (const meaning of group.querySelectorAll(".meaning")) meaning.remove();
    for (const input of group.querySelectorAll("[data-field]")) {
      const own = notes.filter(({ field, quota }) => field === input.dataset.field && quota === (group.dataset.quota ?? quota));
      const invalid = own.some(({ tone }) => tone === "bad");
      input.ariaInvalid = String(invalid);
      input.setAttribute("aria-describedby", slot.id);
      const meaning = own.find(({ tone }) => tone === "meaning");
      if (meaning) input.after(Object.assign(document.createElement("div"), { className: "meaning", textContent: meaning.message }));
      for (const { tone, message } of own.filter(({ tone }) => tone !== "meaning" && !(invalid && tone === "hint")).slice(0, 3)) {
        slot.append(Object.assign(document.createElement("p"), { className: tone, textContent: message }));
      }
    }
  });
}

function markEdits() {
  for (const input of /** @type {NodeListOf<HTMLInputElement>} */ (form.querySelectorAll("[data-was]"))) {
    const edited = input.classList.toggle("edited", input.value.trim() !== input.dataset.was);
    input.title = edited ? `Was ${input.dataset.was || "not set"}` : "";
  }
}

form.addEventListener("click", ({ target }) => {
  const table = target.closest("[data-add]")?.dataset.add;
  if (table) {
    const template = /** @type {HTMLTemplateElement} */ (document.getElementById(`${table}-row`));
    document.getElementById(table).append(template.content.cloneNode(true));
    document.querySelector(`#${table} tbody:last-child :is(select, input)`).focus();
  }
  const row = target.closest("[data-remove]")?.closest("tbody");
  if (row) {
    row.closest("section").querySelector("[data-add], summary").focus();
    row.remove();
    document.body.dispatchEvent(new Event("preview"));
  }
});

// A browser refuses to send a file that has changed since it was chosen, so the form carries what the file held then.
form.addEventListener("change", (event) => {
  const target = /** @type {HTMLInputElement} */ (event.target);
  const [file] = target.files ?? [];
  if (!file) return;
  const reader = new FileReader();
  reader.onloadend = () => {
    const kept = form.querySelector("input[name=kept]");
    const name = form.querySelector("input[name=kept_name]");
    Object.assign(kept, { value: String(reader.result).split("base64,")[1] ?? "", checked: true });
    const problem = reader.error ? " (it could not be read)" : file.size ? "" : " (it is empty)";
    name.value = file.name;
    document.querySelector("#kept strong").textContent = file.name + problem;
    document.getElementById("kept").hidden = false;
    // Choosing the same file again is then a change too.
    target.value = "";
    document.body.dispatchEvent(new Event("preview"));
  };
  // One byte too many is enough for the server to say that the file is too large.
  reader.readAsDataURL(file.slice(0, Number(target.dataset.limit) + 1));
});

function annotate() {
  markEdits();
  showNotes();
}

form.addEventListener("input", markEdits);
form.addEventListener("editor:previewed", annotate);
annotate();
