// The elements that several panels use. A button with `data-option` sets `state.options[option]` to its value.

import { html } from "./dom.js";
import { formatCount } from "./format.js";
import { TERMS } from "./terms.js";

const RANGES = { 300: "5 min", 900: "15 min", 3600: "1 h" };
const collator = new Intl.Collator("en", { numeric: true });

export const renderHeading = (title, ...details) =>
  html("h2", {}, html("span", {}, title), html("small", {}, details));
export const renderPlaceholder = (text) => html("p", { class: "placeholder" }, text);
export const renderSwatch = (color) => html("i", { class: `swatch ${color}` });
export const renderStat = (value, caption, color = null) =>
  html("div", { class: "stat" }, html("b", {}, value), html("span", {}, color && renderSwatch(color), caption));
export const renderStats = (...children) => html("div", { class: "stats" }, children);
export const renderErrorCount = (count) => html("span", { class: count ? "error" : "" }, formatCount(count));

// `TERMS[term]` appears on hover, focus or tap.
export const renderTerm = (term, label = term) =>
  (TERMS[term] ? html("dfn", { tabindex: 0, "data-help": TERMS[term] }, label) : label);

export const getDetailUrl = (kind, name, parameters = {}) => `#${new URLSearchParams({ [kind]: name, ...parameters })}`;
export const renderDetailLink = (kind, name, parameters) => html("a", { href: getDetailUrl(kind, name, parameters) }, name);

export const renderChoice = (state, option, labels) =>
  html("span", { class: "choice" }, Object.entries(labels).map(([value, label]) =>
    html("button", { "data-option": option, value, "aria-pressed": state.options[option] === value }, label)));
export const renderRangeChoice = (state) => renderChoice(state, "range", RANGES);

// A segment is [color class, ratio].
export const renderBar = (...segments) =>
  html("span", { class: "bar" }, segments.map(([color, ratio]) =>
    html("i", { class: color, style: { width: `${100 * Math.min(1, ratio ?? 0)}%` } })));

export const renderStackedBar = (segments) =>
  html("div", { class: "stacked-bar" }, segments.filter(([, ratio]) => ratio).map(([color, ratio]) =>
    html("i", { class: color, style: { flex: 1000 * ratio } })));

// An item is {color, label, note, value, isNegligible}.
export const renderBreakdown = (items) =>
  html("ul", { class: "breakdown" }, items.map(({ color, label, note, value, isNegligible }) =>
    html("li", { "data-key": color, class: isNegligible ? "negligible" : "" },
      renderSwatch(color), html("span", {}, label, note ? html("small", {}, note) : null), html("b", {}, value))));

// `order` is a field's name, after a "-" if descending. Unknown values are last in either direction.
export function sortRows(rows, order) {
  const field = order.replace(/^-/, "");
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const isUnknown = (row) => (row[field] ?? null) === null;
  return rows.toSorted((a, b) => isUnknown(a) - isUnknown(b)
    || (isUnknown(a) ? 0 : (order === field ? 1 : -1) * compare(a[field], b[field])));
}

// A column shows `format(row[field])`, or `render(row)`. One with a `field` can sort its table.
export const defineColumn = (title, field, format, className = "number") =>
  ({ title, field, className, render: (row) => format(row[field], row) });
export const includeIfAny = (rows, field, ...columns) => (rows.some((row) => row[field]) ? columns : []);

// Without `sorting`, the rows keep their order. `row.key` identifies a row between updates.
export function renderTable(columns, rows, sorting = null) {
  const order = sorting && (sorting.state.options[sorting.option] ?? sorting.defaultOrder);
  const renderHeader = ({ title, field, className }) => {
    if (!sorting || !field) return html("th", { class: className }, renderTerm(title));
    const direction = { [field]: "ascending", [`-${field}`]: "descending" }[order] ?? "none";
    const value = order === field ? `-${field}` : field;
    const help = TERMS[title] && { "data-help": TERMS[title] };
    return html("th", { class: className, "aria-sort": direction },
      html("button", { "data-option": sorting.option, value, ...help }, title));
  };
  return html("div", { class: "scrollable" }, html("table", {},
    html("thead", {}, html("tr", {}, columns.map(renderHeader))),
    html("tbody", {}, (sorting ? sortRows(rows, order) : rows).map((row) =>
      html("tr", { "data-key": row.key, class: row.className ?? "" }, columns.map(({ className, render }) =>
        html("td", { class: className }, render(row))))))));
}
