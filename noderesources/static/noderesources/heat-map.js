// Draws the heat map from the JSON in the page, with one cell for each node. A refresh only changes their shades.

/** @typedef {HTMLElement & { node?: string, percent?: number | null }} Cell */

const map = document.getElementById("heat-cells");
const tip = document.getElementById("heat-tip");
let layout;

function shade(percent) {
  if (percent === null) return "none";
  return percent > 100 ? "over" : `s${Math.min(Math.floor(percent / 20), 4)}`;
}

function element(tag, properties, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function band({ title, names }) {
  const cells = element("div", { className: "cells" }, names.map((node) => element("i", { node })));
  const heading = title ? [element("span", { textContent: `${title} · ${names.length.toLocaleString("en")}` })] : [];
  return element("div", { className: "band" }, [...heading, cells]);
}

function draw() {
  const bands = JSON.parse(document.getElementById("heat-data").textContent);
  const values = bands.flatMap((group) => group.values);
  const wanted = JSON.stringify(bands.map(({ title, names }) => [title, names]));
  if (wanted !== layout) {
    layout = wanted;
    map.style.setProperty("--cell", `${values.length > 2000 ? 9 : values.length > 300 ? 14 : 24}px`);
    map.replaceChildren(...bands.map(band));
  }
  map.querySelectorAll("i").forEach((/** @type {Cell} */ cell, index) => {
    if (cell.percent !== values[index]) Object.assign(cell, { percent: values[index], className: shade(values[index]) });
  });
}

map.addEventListener("pointerover", (/** @type {{ target: Cell }} */ { target }) => {
  if (target.node) tip.textContent = `${target.node}: ${target.percent === null ? "no data" : `${target.percent}%`}`;
});
map.addEventListener("pointerleave", () => (tip.textContent = ""));
map.addEventListener("click", (/** @type {{ target: Cell }} */ { target }) => target.node && location.assign(`${encodeURIComponent(target.node)}/`));
document.addEventListener("koordui:refreshed", draw);
draw();
