// Draws each `.chart` from the figure inside it. Plotly's script is large, so it loads only once there is one, and on
// the sign-in page.

function loadPlotly() {
  return new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: document.body.dataset.plotly });
    script.onload = () => resolve(window.Plotly);
    document.head.append(script);
  });
}

let loading;

const AXIS = { gridcolor: "var(--line)", linecolor: "var(--line)", zerolinecolor: "var(--line)", automargin: true };
const THEME = JSON.stringify({
  layout: {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "var(--font)", size: 12, color: "var(--text-soft)" },
    colorway: [1, 2, 3, 4, 5, 6].map((index) => `var(--series-${index})`),
    margin: { t: 8, r: 8, b: 8, l: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { bgcolor: "var(--surface)", bordercolor: "var(--line-strong)", font: { color: "var(--text)" } },
    xaxis: AXIS,
    yaxis: AXIS,
  },
});

function themed(json) {
  const style = getComputedStyle(document.documentElement);
  const colour = (value) => /^var\(--[\w-]+\)$/.test(value) && style.getPropertyValue(value.slice(4, -1));
  return JSON.parse(json, (_, value) => (typeof value === "string" && colour(value)) || value);
}

async function draw(chart) {
  const plot = chart.querySelector(".plot");
  const json = chart.querySelector("script").textContent;
  const version = document.documentElement.dataset.theme + json;
  if (plot.version === version) return;
  const first = !plot.version;
  plot.version = version;
  const { data, layout } = themed(json);
  plot.style.height = `${layout.height}px`;
  // A constant `uirevision` keeps the reader's zoom and drill-down across refreshes.
  const full = { template: themed(THEME), uirevision: location.search || "-", ...layout };
  loading ??= loadPlotly();
  await (await loading).react(plot, data, full, { displayModeBar: false, responsive: true });
  if (first) plot.on("plotly_click", ({ points }) => points[0]?.customdata?.href && location.assign(points[0].customdata.href));
}

const drawAll = () => document.querySelectorAll(".chart").forEach(draw);

// After the first paint, so that the page is readable while Plotly loads.
requestAnimationFrame(() => setTimeout(drawAll));
for (const type of ["koordui:refreshed", "htmx:afterSwap"]) document.addEventListener(type, drawAll);

// The browser fetches and compiles Plotly while the user signs in. It stores the compiled code only at the second run.
if (document.querySelector("[data-prepare-charts]")) requestAnimationFrame(() => setTimeout(() => loadPlotly().then(loadPlotly)));
