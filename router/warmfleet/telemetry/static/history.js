// The detail view of one replica or tenant.

import { renderTimeChart } from "./charts.js";
import { html } from "./dom.js";
import { renderHeading, renderPlaceholder, renderRangeChoice, renderSwatch, renderTerm } from "./elements.js";
import { formatCount, formatDuration, formatNames, formatRate, formatTime, formatWholePercent, pluralize } from "./format.js";

const EVENT_LABELS = {
  added: "added",
  removed: "removed",
  restarted: "restarted",
  ejected: "down",
  restored: "restored",
  draining: "draining",
  config: "new config",
};
// These shift traffic between all replicas, so every replica's history has them.
const FLEET_EVENTS = ["added", "removed", "config"];

const SOURCES = [["gpu", "GPU", "primary"], ["host", "Host", "evicted"], ["storage", "Storage", "prefix_changed"], ["peer", "Peer", "no_checkpoint"]];

// A series is [field, label, color]. One with no value in the range is left out, unless it is the first.
const CHARTS = [
  { title: "Hit rate", format: formatWholePercent, minAxisMaximum: 1, series: [["hit_rate", "Total", "cached"], ...SOURCES] },
  {
    title: "TTFT", format: formatDuration, minAxisMaximum: 0.1,
    series: [["mean_ttft", "Mean", "primary"], ["max_ttft", "Maximum", "secondary"]],
  },
  {
    title: "Requests per second", format: formatRate, minAxisMaximum: 1,
    series: [["request_rate", "Finished", "primary"], ["failure_rate", "Failed", "down"]],
  },
  { title: "SLO attainment", format: formatWholePercent, minAxisMaximum: 1, series: [["slo_attainment", "Met", "serving"]] },
  {
    title: "Engine load, peak", kind: "replica", format: formatCount, minAxisMaximum: 4,
    series: [["running", "Running", "primary"], ["waiting", "Waiting", "warming"]],
  },
  {
    title: "KV cache, peak", kind: "replica", format: formatWholePercent, minAxisMaximum: 1,
    series: [["kv_usage", "In use", "primary"], ["kv_cached", "Cached", "secondary"]],
  },
];

// Events of one kind within one point become one marker, so that scaling by 50 replicas is one line.
function buildMarkers(history, kind, name) {
  const events = history.events.filter((event) =>
    kind === "tenant" || event.replica === name || FLEET_EVENTS.includes(event.kind));
  const groups = Map.groupBy(events, (event) => `${event.kind} ${Math.floor(event.at / history.point_seconds)}`);
  return [...groups].map(([key, group]) => {
    const label = EVENT_LABELS[group[0].kind] ?? group[0].kind;
    const sign = { added: "+", removed: "−" }[group[0].kind];
    const axisLabel = sign ? sign + pluralize(group.length, "replica") : label;
    return { ...group[0], key, label, axisLabel, names: formatNames(group.map((event) => event.replica)) };
  });
}

const renderEvents = (markers) => html("div", { class: "events", "data-key": "events" },
  html("h3", {}, "Events"),
  markers.length
    ? html("ul", {}, markers.toReversed().map(({ key, at, kind, names, label, detail }) =>
      html("li", { "data-key": key }, renderSwatch(kind), html("time", {}, formatTime(at)),
        html("span", {}, `${names} `, html("b", {}, label), detail ? html("small", {}, ` ${detail}`) : null))))
    : html("small", {}, "No restart, scaling, ejection or config change in this range."));

export function renderHistory(state, kind, name, history) {
  const heading = renderHeading([html("small", {}, `${kind} `), name], renderRangeChoice(state));
  if (!history) return [heading, renderPlaceholder("Loading…")];
  if (!Object.hasOwn(history[kind], name)) return [heading, renderPlaceholder(`This ${kind} has no history.`)];
  const columns = history[kind][name];
  const markers = buildMarkers(history, kind, name);
  const times = history.times.map((at) => at + history.point_seconds / 2);
  const range = [history.times[0], history.times.at(-1) + history.point_seconds];
  const renderChart = ({ title, series, ...options }) => html("div", { "data-key": title },
    html("h3", {}, renderTerm(title)),
    renderTimeChart({
      ...options, times, range, markers, isDetailed: true,
      series: series
        .map(([field, label, color], index) => ({ label, color, isFilled: index === 0, values: columns[field] }))
        .filter(({ values }, index) => index === 0 || values?.some((value) => value !== null)),
    }));
  return [
    heading,
    html("div", { class: "charts" }, CHARTS.filter((chart) => (chart.kind ?? kind) === kind).map(renderChart)),
    renderEvents(markers),
  ];
}
