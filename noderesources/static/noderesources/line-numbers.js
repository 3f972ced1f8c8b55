// <line-numbers> wraps a textarea whose lines do not wrap. It numbers the lines, and says where the cursor is.

class LineNumbers extends HTMLElement {
  connectedCallback() {
    const textarea = this.querySelector("textarea");
    const gutter = Object.assign(document.createElement("div"), { className: "gutter", ariaHidden: "true" });
    // A screen reader skips the gutter, and reads this as part of the textarea's description instead.
    const cursor = Object.assign(document.createElement("p"), { className: "help", id: `${textarea.id}-cursor` });
    textarea.setAttribute("aria-describedby", `${textarea.getAttribute("aria-describedby") ?? ""} ${cursor.id}`);
    this.append(gutter, cursor);

    const update = () => {
      const numbers = textarea.value.split("\n").map((_, index) => index + 1).join("\n");
      if (gutter.textContent !== numbers) gutter.textContent = numbers;
      gutter.scrollTop = textarea.scrollTop;
      const lines = textarea.value.slice(0, textarea.selectionStart).split("\n");
      cursor.textContent = `The cursor is at line ${lines.length}, column ${[...lines.at(-1)].length + 1}.`;
    };
    for (const type of ["input", "scroll", "keyup", "pointerup"]) textarea.addEventListener(type, update);
    update();
  }
}

customElements.define("line-numbers", LineNumbers);
