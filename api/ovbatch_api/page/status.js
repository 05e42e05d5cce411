// The status page. Whatever comes from the server enters the page as a text node, and never as markup.

const REFRESH_MS = 1000;
const JOBS_AT_A_TIME = 25;
const MAX_JOBS = 1000;
const FORMATS = { jsonl: "JSONL", parquet: "Parquet", csv: "CSV" };

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 });
// fetch() refuses a URL that inherits a name and password from the address bar.
const address = (path) => new URL(path, location.origin + location.pathname);
let jobsShown = JOBS_AT_A_TIME;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const cell = (...children) => element("td", {}, ...children);
const note = (text, className = "") => text && element("small", { className }, text);

function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

async function call(path, options) {
  const response = await fetch(address(path), options);
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.message);
  return reply;
}

function report(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

function jobRow(batch) {
  const { total, completed, failed } = batch.request_counts;
  const finished = completed + failed;
  const [fault] = batch.errors?.data ?? [];
  const download = ([format, label]) =>
    element("a", { href: `v1/batches/${batch.id}/results?format=${format}&partial=true`, download: "" }, label);
  const canCancel = ["validating", "in_progress"].includes(batch.status);
  return [
    cell(batch.input_name, note(batch.id), note(new Date(batch.created_at * 1000).toLocaleString())),
    cell(batch.model, note(batch.model && batch.precision)),
    cell(element("span", { className: batch.status }, batch.status.replace("_", " ")), note(batch.waiting_reason)),
    cell(element("progress", { value: batch.progress }), note(`${number(finished)} of ${number(total)} rows`)),
    cell(batch.seconds_left !== null && duration(batch.seconds_left)),
    cell(
      ...Object.entries(batch.failures).map(([code, count]) => note(`${number(count)} ${code}`, "trouble")),
      fault && note((fault.line ? `line ${fault.line}: ` : "") + fault.message, "trouble"),
    ),
    element(
      "td",
      { className: "actions" },
      ...(finished ? Object.entries(FORMATS).map(download) : []),
      canCancel && element("button", { onclick: () => cancel(batch) }, "Cancel"),
    ),
  ];
}

function workerRow({ registration, is_alive, silent_seconds, shards_held }) {
  const trouble = registration.problem ?? (!is_alive && `silent for ${duration(silent_seconds)}`);
  const activity = shards_held ? "working" : "idle";
  return [
    cell(registration.id),
    cell(registration.model, note([registration.precision, registration.fingerprint?.slice(0, 12)].filter(Boolean).join(", "))),
    cell(registration.device),
    cell(String(shards_held)),
    element("td", { className: trouble ? "trouble" : activity }, trouble || activity),
  ];
}

// Only the cells that changed are replaced, so that a click or a selection survives a refresh.
function fill(id, entries, keyOf, cellsOf) {
  const body = byId(id);
  const existing = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  entries.forEach((entry, place) => {
    const row = existing.get(keyOf(entry)) ?? element("tr", {}, ...cellsOf(entry));
    row.dataset.key = keyOf(entry);
    cellsOf(entry).forEach((fresh, column) => fresh.isEqualNode(row.cells[column]) || row.cells[column].replaceWith(fresh));
    if (body.rows[place] !== row) body.insertBefore(row, body.rows[place] ?? null);
  });
  while (body.rows.length > entries.length) body.lastChild.remove();
  byId(`no-${id}`).hidden = entries.length > 0;
}

function plot(rates) {
  const svg = byId("plot");
  const peak = Math.max(...rates);
  const shape = (tag) => document.createElementNS(svg.namespaceURI, tag);
  const bars = rates.flatMap((rate, period) => {
    if (!rate) return [];
    const bar = shape("rect");
    const box = { x: period / rates.length, y: 1 - rate / peak, width: 0.85 / rates.length, height: rate / peak };
    for (const [name, value] of Object.entries(box)) bar.setAttribute(name, value);
    bar.appendChild(shape("title")).append(`${number(rate)} rows/s`);
    return [bar];
  });
  svg.replaceChildren(...bars);
  byId("peak").textContent = peak ? `${number(peak)} rows/s` : "No rows were recorded in this time.";
  byId("span-start").textContent = `${byId("span").selectedOptions[0].text} ago`;
}

async function cancel(batch) {
  if (!confirm(`Cancel ${batch.input_name}? Its finished rows are kept.`)) return;
  try {
    await call(`v1/batches/${batch.id}/cancel`, { method: "POST" });
    report("refusal", "");
  } catch (error) {
    report("refusal", `${batch.id} was not cancelled: ${error.message}`);
  }
  await refresh();
}

async function refresh() {
  try {
    const overview = await call(`overview?minutes=${byId("span").value}&limit=${jobsShown}`);
    fill("jobs", overview.batches, (batch) => batch.id, jobRow);
    fill("workers", overview.workers, ({ registration }) => [registration.id, registration.model, registration.precision].join(), workerRow);
    plot(overview.rows_per_second);
    byId("more").hidden = !overview.has_more || jobsShown >= MAX_JOBS;
    report("outage", "");
  } catch (error) {
    report("outage", `This page is out of date, and keeps trying: ${error.message}`);
  }
}

byId("span").onchange = refresh;
byId("more").onclick = () => {
  jobsShown += JOBS_AT_A_TIME;
  refresh();
};
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
