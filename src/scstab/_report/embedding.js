// The interactive embedding. ECharts draws, zooms and hit-tests; this file chooses the colours.
"use strict";

const data = JSON.parse(document.getElementById("embedding-data").textContent);
const container = document.getElementById("chart");
const colourSelect = document.getElementById("colour-by");
const chart = echarts.init(container);

const CELLS = [...data.x.keys()];
const OPACITY_STEPS = 4;
const MAX_LABEL_CHARACTERS = 250;
const [EXPORT_SIZE, TITLE_HEIGHT] = [640, 50];
const BACKGROUND = { colour: "#ebebeb", layer: 0 };
const UNMOVED = { colour: "#b4bcc4", layer: 1, name: "never moves" };
const CLUSTER_STYLES = [
  ...data.clusters.map((cluster, index) => ({ ...cluster, index, layer: 2 })),
  { colour: "#000000", layer: 2, name: "a new cluster" },
];
const SCORE_STYLES = data.scoreColours.map((colour, step, { length }) => ({
  colour,
  layer: 1 + length - step,
  name: `${(step / length).toFixed(1)}–${((step + 1) / length).toFixed(1)}`,
}));
const SCORE_DESCRIPTIONS = {
  score: `The cell score (element-centric similarity) is the overlap of a cell's ${data.noun} with its cluster in a run, under its worst perturbation. 1 is identical.`,
  confidence: `Confidence is the share of runs that assign a cell to its present ${data.noun}.`,
};

/** For each perturbation, a map from a cell that moves to its most frequent destination. */
const moves = data.moves.map(
  ({ cell, destination, count, n_runs }) =>
    new Map(
      cell.map((cellIndex, row) => [
        cellIndex,
        { destination: destination[row], count: count[row], runCount: n_runs[row] },
      ]),
    ),
);
const cellsByCluster = Map.groupBy(CELLS, (cell) => data.cluster[cell]);
let seriesCells = [];
let drawnSelection = null;

const getMedian = (values) => values.sort((first, second) => first - second)[values.length >> 1];
const getPointSize = (cellCount) => Math.min(7, Math.max(2, 200 / Math.sqrt(cellCount)));
const hasSection = (index) => document.getElementById(`cluster-${index}`) !== null;

/** Return the index of the cluster that the URL selects, or null. */
function getSelectedCluster() {
  const match = /^#cluster-(\d+)$/.exec(location.hash);
  return match && hasSection(match[1]) ? Number(match[1]) : null;
}

/** Return the style and the opacity of `cell` under the colouring `mode`. */
function getCellStyle(cell, mode, selected) {
  const cluster = data.cluster[cell];
  const move = moves[mode]?.get(cell);
  const isShown = selected === null || selected === cluster || selected === move?.destination;
  if (cluster < 0 || !isShown) return [BACKGROUND, 1];
  if (mode === "label") return [CLUSTER_STYLES[cluster], 1];
  if (mode in SCORE_DESCRIPTIONS) {
    const step = Math.floor((Math.min(data[mode][cell], 99) * SCORE_STYLES.length) / 100);
    return [SCORE_STYLES[step] ?? BACKGROUND, 1];
  }
  if (!move) return [UNMOVED, 1];
  const opacity = Math.ceil((OPACITY_STEPS * move.count) / move.runCount) / OPACITY_STEPS;
  return [CLUSTER_STYLES[move.destination], opacity];
}

/** Return one group per colour and opacity, in drawing order, and the entries of the legend. */
function groupCells(mode, selected) {
  const cellStyles = CELLS.map((cell) => getCellStyle(cell, mode, selected));
  const getKey = ([style, opacity]) => `${style.layer} ${style.colour} ${opacity}`;
  const groups = [...Map.groupBy(CELLS, (cell) => getKey(cellStyles[cell])).values()].map(
    (cells) => ({ ...cellStyles[cells[0]][0], opacity: cellStyles[cells[0]][1], cells }),
  );
  groups.sort((first, second) => first.layer - second.layer || first.opacity - second.opacity);
  const usedStyles = new Set(cellStyles.map(([style]) => style));
  const legend = [UNMOVED, ...CLUSTER_STYLES].filter((style) => usedStyles.has(style));
  return { groups, legend: mode in SCORE_DESCRIPTIONS ? SCORE_STYLES : legend };
}

function createCellSeries({ colour, opacity, cells }, symbolSize) {
  return {
    type: "scatter",
    large: true,
    largeThreshold: 1,
    progressive: 0,
    symbolSize,
    itemStyle: { color: colour, opacity },
    data: cells.map((cell) => [data.x[cell], data.y[cell]]),
  };
}

/** Return a series with the clusters' names at their medians. Of many, only the selected one. */
function createLabelSeries(selected) {
  const showsAllLabels = data.clusters.map(({ name }) => name).join("").length <= MAX_LABEL_CHARACTERS;
  const indices = [...cellsByCluster.keys()].filter(
    (index) => index >= 0 && (showsAllLabels || index === selected),
  );
  return {
    type: "scatter",
    tooltip: { show: false },
    z: 10,
    symbolSize: 1,
    itemStyle: { color: "transparent", opacity: 1 },
    label: {
      show: true,
      formatter: ({ dataIndex }) => data.clusters[indices[dataIndex]].name,
      color: "#1a1a1a",
      fontWeight: "bold",
      textBorderColor: "#ffffff",
      textBorderWidth: 3,
    },
    data: indices.map((index) => ({
      cluster: index,
      value: [data.x, data.y].map((axis) =>
        getMedian(cellsByCluster.get(index).map((cell) => axis[cell])),
      ),
      label: { offset: [0, index === selected ? -20 : 0] },
    })),
  };
}

/** Return the tooltip as an element, so that a label is never parsed as HTML. */
function createTooltip({ seriesIndex, dataIndex }) {
  const cell = seriesCells[seriesIndex][dataIndex];
  const cluster = data.clusters[data.cluster[cell]];
  const lines = [cluster ? `${data.noun} ${cluster.name}` : "not scored"];
  for (const [mode, title] of [["score", "cell score"], ["confidence", "confidence"]]) {
    if (data[mode][cell] >= 0) lines.push(`${title} ${(data[mode][cell] / 100).toFixed(2)}`);
  }
  const move = moves[colourSelect.value]?.get(cell);
  if (move) {
    const { name } = CLUSTER_STYLES[move.destination];
    lines.push(`goes to ${name} in ${move.count}/${move.runCount} runs`);
  }
  return Object.assign(document.createElement("div"), { id: "tooltip", innerText: lines.join("\n") });
}

function createLegendItem({ colour, name, index }) {
  const swatch = document.createElement("span");
  swatch.style.background = colour;
  const link = Object.assign(document.createElement("a"), { href: `#cluster-${index}`, text: name });
  const item = document.createElement("li");
  item.append(swatch, hasSection(index) ? link : name);
  return item;
}

function describeColours(mode, selected) {
  const subject = selected === null ? "that move" : `that leave or join this ${data.noun}`;
  if (mode in moves) return `Cells ${subject} have the colour of their most frequent destination, paler if they seldom go there.`;
  return SCORE_DESCRIPTIONS[mode] ?? "";
}

/** Return a title such as "UMAP, cluster 8, coloured by cell score". */
function describeView() {
  const selected = getSelectedCluster();
  const selection = selected === null ? "" : `, ${data.noun} ${data.clusters[selected].name}`;
  return `${data.name}${selection}, coloured by ${colourSelect.selectedOptions[0].text}`;
}

function drawCells() {
  const [mode, selected] = [colourSelect.value, getSelectedCluster()];
  const { groups, legend } = groupCells(mode, selected);
  seriesCells = groups.map(({ cells }) => cells);
  drawnSelection = selected;
  // A small selected cluster gets larger points than the background.
  const selectedCount = cellsByCluster.get(selected)?.length ?? CELLS.length;
  const series = groups.map((group) =>
    createCellSeries(group, getPointSize(group.layer ? selectedCount : CELLS.length)),
  );
  series.push(createLabelSeries(selected));
  chart.setOption({ series }, { replaceMerge: ["series"] });
  document.getElementById("legend").replaceChildren(...legend.map(createLegendItem));
  document.getElementById("view-title").textContent = describeView();
  document.getElementById("colour-description").textContent = describeColours(mode, selected);
}

/** Scale the visible range by `factor`, and shift it by the given shares of its width. */
function moveView(factor, shifts = [0, 0]) {
  const batch = chart.getOption().dataZoom.map(({ start, end }, dataZoomIndex) => {
    const span = Math.min(100, Math.max(1, (end - start) * factor));
    const newStart = (start + end - span) / 2 + shifts[dataZoomIndex] * span;
    const clampedStart = Math.min(100 - span, Math.max(0, newStart));
    return { dataZoomIndex, start: clampedStart, end: clampedStart + span };
  });
  chart.dispatchAction({ type: "dataZoom", batch });
}

/** Return the current view, with its title and legend, as the URL of an SVG image. */
function renderSvg() {
  const { legend } = groupCells(colourSelect.value, getSelectedCluster());
  const [rowCount, columnWidth] = [28, 250];
  const width = EXPORT_SIZE + columnWidth * Math.ceil(legend.length / rowCount);
  const exported = echarts.init(null, null, { renderer: "svg", ssr: true, width, height: EXPORT_SIZE + TITLE_HEIGHT });
  const { xAxis, yAxis, dataZoom, series } = chart.getOption();
  const legendSeries = legend.map(({ name, colour }) => ({ type: "scatter", name, itemStyle: { color: colour, opacity: 1 } }));
  exported.setOption({
    animation: false,
    backgroundColor: "#ffffff",
    grid: { left: 0, top: TITLE_HEIGHT, width: EXPORT_SIZE, height: EXPORT_SIZE, outerBoundsMode: "none" },
    title: { text: document.title, subtext: describeView(), left: 4, top: 4, itemGap: 6, textStyle: { fontSize: 14 } },
    legend: { orient: "vertical", left: EXPORT_SIZE, top: TITLE_HEIGHT, itemGap: 7, data: legend.map(({ name }) => name) },
    xAxis,
    yAxis,
    dataZoom,
    series: [...series.filter(Boolean), ...legendSeries],
  });
  const blob = new Blob([exported.renderToSVGString()], { type: "image/svg+xml" });
  exported.dispose();
  return URL.createObjectURL(blob);
}

const axis = { show: false, min: -0.04 * data.gridSize, max: 1.04 * data.gridSize };
const zoom = { type: "inside", filterMode: "none", minSpan: 1, preventDefaultMouseMove: false };
chart.setOption({
  animation: false,
  grid: { left: 0, right: 0, top: 0, bottom: 0, outerBoundsMode: "none" },
  xAxis: axis,
  yAxis: axis,
  dataZoom: [{ ...zoom, xAxisIndex: 0 }, { ...zoom, yAxisIndex: 0 }],
  tooltip: { formatter: createTooltip, confine: true, transitionDuration: 0 },
});
drawCells();

chart.on("click", ({ seriesIndex, dataIndex, data: label }) => {
  const cells = seriesCells[seriesIndex];
  const index = cells ? data.cluster[cells[dataIndex]] : label.cluster;
  if (hasSection(index)) location.hash = `cluster-${index}`;
});
new ResizeObserver(() => chart.resize()).observe(container);
addEventListener("hashchange", () => {
  if (getSelectedCluster() === drawnSelection) return;
  colourSelect.value = "label";
  moveView(Infinity);
  drawCells();
});
// ECharts cancels every wheel event that reaches it. A pinch on a trackpad also sets ctrlKey.
container.addEventListener(
  "wheel",
  (event) => event.ctrlKey || event.metaKey || event.stopPropagation(),
  { capture: true, passive: true },
);
colourSelect.addEventListener("change", drawCells);
container.addEventListener("keydown", (event) => {
  const shifts = { ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowDown: [0, -0.2], ArrowUp: [0, 0.2] };
  if (event.key in shifts) {
    event.preventDefault();
    moveView(1, shifts[event.key]);
  }
});
document.getElementById("explorer").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.zoom) moveView(Number(dataset.zoom));
  else if (dataset.export) saveSvg(describeView(), renderSvg(), dataset.export);
  else if (dataset.moves) {
    colourSelect.value = dataset.moves;
    drawCells();
    container.scrollIntoView({ block: "nearest" });
  }
});
