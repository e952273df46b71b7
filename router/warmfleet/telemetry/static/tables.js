// The tables of replicas, tenants and response cache layers.

import { renderRing, renderSparkline } from "./charts.js";
import { html } from "./dom.js";
import {
  defineColumn, getDetailUrl, includeIfAny, renderBar, renderChoice, renderDetailLink, renderErrorCount, renderHeading,
  renderPlaceholder, renderRangeChoice, renderStat, renderTable, renderTerm, sortRows,
} from "./elements.js";
import {
  formatCost, formatCount, formatDuration, formatPercent, formatRange, formatWholePercent, pluralize, sumBy,
} from "./format.js";

const MAX_TABLE_ROWS = 16;
const MAX_LISTED_OUTLIERS = 8;
const MIN_OUTLIER_REQUESTS = 5;
const SINCE_START = "totals since the router started";

// terms.js states these thresholds.
const OUTLIER_RULES = {
  hit_rate: (value, median) => value < median - 0.15,
  mean_ttft: (value, median) => value > Math.max(2 * median, median + 0.1),
};

const LAYER_LABELS = {
  exact: "Exact cache",
  shared: "Coalesced request",
  similar: "Semantic cache",
  classifier: "Classifier",
  small: "Small model",
  large: "Large model",
  model: "Model",
};

// Returns copies of `rows` with `outliers`: the fields in which a row is much worse than the median row.
function markOutliers(rows) {
  const marked = rows.map((row) => ({ ...row, key: row.name, outliers: [] }));
  for (const [field, isOutlier] of Object.entries(OUTLIER_RULES)) {
    const known = sortRows(marked.filter((row) => row.requests >= MIN_OUTLIER_REQUESTS && Number.isFinite(row[field])), field);
    if (known.length < 3) continue;
    const median = (known[known.length >> 1][field] + known[(known.length - 1) >> 1][field]) / 2;
    for (const row of known) if (isOutlier(row[field], median)) row.outliers.push(field);
  }
  return marked;
}

const defineOutlierColumn = (title, field, format) => defineColumn(title, field, (value, row) =>
  html(row.outliers.includes(field) ? "mark" : "span", {}, format(value)));

const defineHistoryColumns = (state, kind) => [
  defineOutlierColumn("Hit rate", "hit_rate", formatPercent),
  {
    title: formatRange(state, +state.options.range),
    className: "wide",
    render: ({ name }) => html("a", { href: getDetailUrl(kind, name), tabindex: -1, "aria-hidden": true },
      renderSparkline(state.history, kind, name)),
  },
];

const getHitRateStyle = (replica) => ({ "--hit-rate": formatWholePercent(replica.hit_rate ?? 0) });
const renderState = (state) => html("span", { class: `state ${state}` }, state);
const renderHealth = (health) => html("span", { class: `health ${health}` }, health);
const renderMeter = (color) => (ratio) => html("span", { class: "meter" }, renderBar([color, ratio]), formatWholePercent(ratio));
const formatTooltip = (replica) => [
  `${replica.name}: ${replica.state}, ${replica.health}`,
  `Hit rate ${formatPercent(replica.hit_rate)} over ${pluralize(replica.requests, "request")}`,
  `${formatCount(replica.running)} running, ${formatCount(replica.waiting)} waiting`,
  `KV ${formatWholePercent(replica.kv_usage)} in use, ${formatWholePercent(replica.kv_cached)} cached`,
  `${formatPercent(replica.ring_share)} of the hash ring`,
].join("\n");

const renderReplicaTable = (state, replicas) => renderTable([
  defineColumn("Replica", "name", (name, { index }) =>
    [index !== null && html("small", {}, index), renderDetailLink("replica", name)], "name"),
  ...defineHistoryColumns(state, "replica"),
  defineColumn("State", "state", renderState, ""),
  defineColumn("Health", "health", renderHealth, ""),
  defineOutlierColumn("Mean TTFT", "mean_ttft", formatDuration),
  defineColumn("Requests", "requests", formatCount),
  ...includeIfAny(replicas, "failed", defineColumn("Failed", "failed", renderErrorCount)),
  defineColumn("Running", "running", formatCount),
  defineColumn("KV in use", "kv_usage", renderMeter("primary")),
  defineColumn("KV cached", "kv_cached", renderMeter("secondary")),
], replicas, { state, option: "replicaOrder", defaultOrder: "name" });

function renderTileBody(replica) {
  if (replica.health !== "healthy") return renderHealth(replica.health);
  if (replica.state !== "serving") return renderState(replica.state);
  return html("p", {}, html("b", {}, formatWholePercent(replica.hit_rate)), formatCount(replica.running));
}

// A tile truncates the start of the name, because a fleet's replica names differ only in their suffix.
const renderReplicaTiles = (state, replicas) => html("div", { "data-key": "tiles" },
  html("div", { class: "tiles" }, replicas.map((replica) =>
    html("a", {
      class: `tile ${replica.state} ${replica.outliers.length ? "outlier" : ""}`,
      "data-key": replica.name,
      href: getDetailUrl("replica", replica.name),
      title: formatTooltip(replica),
    },
    html("small", {}, html("bdi", {}, replica.name)),
    renderTileBody(replica),
    renderSparkline(state.history, "replica", replica.name)))),
  html("p", { class: "legend" }, "A tile has the hit rate, the requests running, and the hit rate's history."));

function renderOutliers(replicas) {
  const outliers = sortRows(replicas.filter((replica) => replica.outliers.length), "hit_rate");
  const formatValues = ({ outliers: fields, hit_rate, mean_ttft }) => fields.map((field) =>
    (field === "hit_rate" ? `hit rate ${formatWholePercent(hit_rate)}` : `TTFT ${formatDuration(mean_ttft)}`)).join(", ");
  return outliers.length > 0 && html("p", { class: "outliers" }, renderTerm("Outliers"),
    outliers.slice(0, MAX_LISTED_OUTLIERS).map((replica) =>
      html("mark", { "data-key": replica.name }, renderDetailLink("replica", replica.name), ` ${formatValues(replica)}`)),
    outliers.length > MAX_LISTED_OUTLIERS && `and ${outliers.length - MAX_LISTED_OUTLIERS} more`);
}

function renderPool(state, pool) {
  const isSmall = pool.replicas.length <= MAX_TABLE_ROWS;
  const replicas = markOutliers(sortRows(pool.replicas, "name").map((replica, index) => ({
    ...replica,
    index: isSmall ? index : null,
    kv_cached: replica.capacity_tokens ? Math.min(1, replica.indexed_tokens / replica.capacity_tokens) : null,
  })));
  const arcs = replicas.map((replica) => ({
    share: replica.ring_share,
    color: replica.state,
    style: getHitRateStyle(replica),
    title: formatTooltip(replica),
    label: replica.index,
  }));
  const capacity = formatCount(sumBy(replicas, (replica) => replica.capacity_tokens));
  return html("section", { "data-key": pool.model },
    renderHeading(pool.model,
      `${pluralize(replicas.length, "replica")}, ${formatRange(state, state.view.window_seconds)}`,
      !isSmall && renderChoice(state, "layout", { tiles: "Tiles", table: "Table" }),
      html("span", {}, "History ", renderRangeChoice(state))),
    !isSmall && renderOutliers(replicas),
    html("div", { class: "pool" },
      isSmall || state.options.layout === "table" ? renderReplicaTable(state, replicas) : renderReplicaTiles(state, replicas),
      html("figure", {},
        renderRing(arcs.filter((arc) => arc.share), renderStat(capacity, "tokens of KV")),
        html("figcaption", {}, "Shares of the ", renderTerm("hash ring"), ", shaded by hit rate"))));
}

export const renderPools = (state) => (state.view.pools.length
  ? state.view.pools.map((pool) => renderPool(state, pool))
  : [html("section", {}, renderHeading("Replicas"), renderPlaceholder("No replica has responded yet."))]);

export function renderTenants(state) {
  const { tenants } = state.view;
  const heading = renderHeading("Tenants", SINCE_START);
  if (!tenants.length) return [heading, renderPlaceholder("No requests yet.")];
  return [heading, renderTable([
    defineColumn("Tenant", "name", (name) => renderDetailLink("tenant", name), "name"),
    ...defineHistoryColumns(state, "tenant"),
    ...includeIfAny(tenants, "common_tokens",
      defineColumn("On common prefix", "common_hit_rate", formatPercent),
      defineColumn("On tenant text", "own_hit_rate", formatPercent)),
    defineColumn("Requests", "requests", formatCount),
    defineColumn("Failed", "failed", renderErrorCount),
    defineColumn("Prompt tokens", "prompt_tokens", formatCount),
    defineColumn("Prefill saved", "prefill_seconds_saved", formatDuration),
    ...includeIfAny(tenants, "spend_saved", defineColumn("Spend saved", "spend_saved", formatCost)),
    ...includeIfAny(tenants, "stale_outputs", defineColumn("Stale outputs", "stale_outputs", renderErrorCount)),
  ], markOutliers(tenants), { state, option: "tenantOrder", defaultOrder: "-prompt_tokens" })];
}

export function renderLayers({ view }) {
  const tenants = [...Map.groupBy(view.layers, (layer) => layer.tenant)]
    .filter(([, layers]) => layers.some((layer) => layer.name !== "model"))
    .sort(([a], [b]) => a.localeCompare(b));
  if (!tenants.length) return [];
  const rows = tenants.flatMap(([tenant, layers]) => {
    const sumField = (field) =>
      (layers.some((layer) => layer[field] !== null) ? sumBy(layers, (layer) => layer[field]) : null);
    const total = Object.fromEntries(Object.keys(layers[0]).map((field) => [field, sumField(field)]));
    const order = Object.keys(LAYER_LABELS);
    layers.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
    const hit_rate = total.answers ? total.calls_avoided / total.answers : null;
    return [
      { ...total, key: tenant, tenant, label: html("b", {}, "All"), hit_rate, mean_lookup_seconds: null },
      ...layers.map((layer) =>
        ({ ...layer, key: `${tenant} ${layer.name}`, tenant: "", label: LAYER_LABELS[layer.name] ?? layer.name })),
    ];
  });
  return [renderHeading("Response cache, model cascade and cost", SINCE_START), renderTable([
    defineColumn("Tenant", "tenant", (name) => html("span", {}, name), "name"),
    defineColumn("Layer", "label", (label) => label, ""),
    defineColumn("Responses", "answers", formatCount),
    defineColumn("Lookup hits", "hit_rate", formatPercent),
    defineColumn("Calls avoided", "calls_avoided", formatCount),
    defineColumn("Mean lookup", "mean_lookup_seconds", formatDuration),
    defineColumn("Failed lookups", "failures", renderErrorCount),
    ...includeIfAny(rows, "shadow_hits", defineColumn("Shadow hits", "shadow_hits", formatCount)),
    ...includeIfAny(rows, "escalations", defineColumn("Escalated", "escalations", formatCount)),
    ...includeIfAny(rows, "spend_without_caching",
      defineColumn("Spend", "spend", formatCost),
      defineColumn("Without caching", "spend_without_caching", formatCost)),
  ], rows)];
}
