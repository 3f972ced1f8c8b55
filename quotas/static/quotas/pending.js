// If "Would it start?" gets no answer, this says why, in place of the last answer. The pasted text stays.

const form = document.getElementById("check-form");

for (const type of /** @type {const} */ (["htmx:responseError", "htmx:sendError", "htmx:timeout"])) {
  form.addEventListener(type, ({ detail: { xhr } }) => {
    const page = new DOMParser().parseFromString(xhr.responseText, "text/html");
    const said = page.querySelector("[data-failure]")?.textContent ?? `koordui returned status ${xhr.status}.`;
    const textContent = `The check failed. ${xhr.status ? said : "koordui is not responding."}`;
    document.getElementById("checked").replaceChildren(Object.assign(document.createElement("p"), { className: "note bad", textContent }));
  });
}
