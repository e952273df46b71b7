import { html, svg } from "./dom.js";
import { formatTime } from "./format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const TIME_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800];

// Returns the smallest of 1, 2, 4, 6, 8 times a power of ten that is at least `value`.
function roundAxisMaximum(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

// A canvas cannot use CSS variables, so this resolves the `--color` of a class.
function resolveColor(className, opacity = 1) {
  const probe = html("i", { class: className, style: { color: `rgb(from var(--color) r g b / ${opacity})` } });
  document.body.append(probe);
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

// A value between two gaps has no line, so it is drawn as a point.
const findIsolatedPoints = (values) => [...values.keys()].filter((index) =>
  values[index] !== null && (values[index - 1] ?? null) === null && (values[index + 1] ?? null) === null);

function drawMarkers(plot, markers) {
  const { ctx: context, bbox: { left, top, width, height } } = plot;
  const scale = devicePixelRatio;
  const rowStarts = [Infinity, Infinity]; // Labels take two rows, and one that fits in neither is left out.
  context.save();
  context.setLineDash([3 * scale, 3 * scale]);
  Object.assign(context, { lineWidth: scale, font: FONT.replace("11", 11 * scale), textAlign: "left", textBaseline: "bottom" });
  for (const { at, kind, axisLabel } of markers.toReversed()) {
    const x = Math.round(plot.valToPos(at, "x", true));
    context.strokeStyle = context.fillStyle = resolveColor(kind);
    context.stroke(new Path2D(`M${x} ${top}v${height}`));
    const labelWidth = context.measureText(axisLabel).width;
    const start = Math.min(x - labelWidth / 2, left + width + 20 * scale - labelWidth);
    const row = rowStarts.findIndex((rowStart) => start + labelWidth + 4 * scale <= rowStart);
    if (row < 0) continue;
    context.fillText(axisLabel, start, top - (2 + 11 * row) * scale);
    rowStarts[row] = start;
  }
  context.restore();
}

class TimeChart extends HTMLElement {
  #plot = null;
  #layout = "";
  #observer = new ResizeObserver(() => this.update(this.chart));

  connectedCallback() {
    this.#observer.observe(this);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
    this.#plot?.destroy();
    this.#plot = null;
  }

  update(chart) {
    this.chart = chart;
    if (!this.clientWidth) return;
    const layout = JSON.stringify([this.clientWidth, resolveColor("grid"), chart.series.map(({ label }) => label)]);
    const data = [chart.times, ...chart.series.map(({ values }) => values)];
    if (this.#plot && layout === this.#layout) return this.#plot.setData(data);
    this.#plot?.destroy();
    this.#layout = layout;
    this.#plot = new uPlot(this.#buildOptions(), data, this);
  }

  #buildOptions() {
    const { series, format, minAxisMaximum, isDetailed = false } = this.chart;
    const axis = { stroke: resolveColor("axis"), font: FONT, ticks: { show: false }, gap: 4 };
    // Without a cursor, the legend shows the latest value.
    const getLegendValue = (plot, value, seriesIndex, index) =>
      (index === null ? plot.data[seriesIndex].findLast((each) => each !== null) : value);
    return {
      width: this.clientWidth,
      height: isDetailed ? 150 : 108,
      padding: [isDetailed ? 26 : 8, 24, 0, 0],
      legend: { show: isDetailed },
      cursor: { show: isDetailed, y: false, drag: { x: false }, sync: { key: isDetailed ? "detail" : null } },
      scales: {
        x: { range: () => this.chart.range },
        y: { range: (_plot, _minimum, maximum) => [0, roundAxisMaximum(Math.max(minAxisMaximum, maximum))] },
      },
      axes: [
        {
          ...axis, size: 20, space: 70, incrs: TIME_STEPS, grid: { show: false },
          values: (_plot, times, _axis, _space, step) => times.map((at) => formatTime(at).slice(0, step < 60 ? 8 : 5)),
        },
        {
          ...axis, size: 48, grid: { stroke: resolveColor("grid"), width: 1 },
          splits: (_plot, _axis, _minimum, maximum) => [0, maximum / 2, maximum],
          values: (_plot, values) => values.map((value) => (value ? format(value) : "0")),
        },
      ],
      series: [
        { label: "At", value: (_plot, at) => (at === null ? "latest" : formatTime(at)) },
        ...series.map(({ label, color, isFilled }) => ({
          label, width: 2, stroke: resolveColor(color), fill: isFilled ? resolveColor(color, 0.13) : null,
          value: (...parameters) => format(getLegendValue(...parameters)),
          points: {
            show: false, size: 5, fill: resolveColor(color),
            filter: (plot, index) => findIsolatedPoints(plot.data[index]),
          },
        })),
      ],
      hooks: { draw: [(plot) => drawMarkers(plot, this.chart.markers ?? [])] },
    };
  }
}
customElements.define("time-chart", TimeChart);

// `chart` is {times, range, series, format, minAxisMaximum, markers, isDetailed}.
// A series is {label, color, values, isFilled}. A null value is a gap in the line, not a drop to zero.
export const renderTimeChart = (chart) =>
  Object.assign(html("time-chart", { class: chart.isDetailed ? "detailed" : "" }), { chart });

// The hit rate of a replica or tenant from 0 to 100%, with the replica's own events.
export function renderSparkline(history, kind, name) {
  const values = history?.[kind][name]?.hit_rate ?? [];
  const getX = (index) => (100 * index / values.length).toFixed(1);
  const line = values.map((value, index) => (value === null ? ""
    : `${(values[index - 1] ?? null) === null ? "M" : "L"}${getX(index + 0.5)} ${Math.round(100 - 100 * value)}h0`));
  const events = values.length && kind === "replica" ? history.events.filter((event) => event.replica === name) : [];
  return svg("svg", { class: "sparkline", viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
    svg("path", { class: "grid", d: "M0 100H100" }),
    events.map((event) =>
      svg("path", { class: event.kind, d: `M${getX((event.at - history.times[0]) / history.point_seconds)} 0V100` })),
    svg("path", { class: "line cached", d: line.join("") }));
}

// An arc is {share, color, style, title, label}.
export function renderRing(arcs, ...center) {
  const gap = arcs.length > 1 ? Math.min(0.006, 0.15 / arcs.length) : 0;
  let start = 0;
  const shapes = arcs.flatMap(({ share, color, style, title, label }) => {
    const angle = 2 * Math.PI * (start + share / 2);
    const arc = svg("circle", {
      class: `arc ${color}`, style, r: 38, pathLength: 1,
      "stroke-dasharray": `${Math.max(0, share - gap)} 1`, "stroke-dashoffset": -start - gap / 2,
    }, svg("title", {}, title));
    start += share;
    const position = { x: 49 * Math.sin(angle), y: -49 * Math.cos(angle) };
    return [arc, label !== null && svg("text", position, label)];
  });
  return html("div", { class: "ring" },
    svg("svg", { viewBox: "-54 -54 108 108" }, shapes), html("div", {}, center));
}
