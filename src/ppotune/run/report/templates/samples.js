// Picks, searches and sorts the samples. It only moves and hides rows, and never writes markup.
const PAGE = 64;
const [table, batch, search, count, elsewhere, more] = ["table", "batch", "search", "count", "elsewhere", "more"].map((id) => document.getElementById(id));
const plain = (text) => text.toLowerCase().replace(/\s+/g, " ");
const samples = [...table.tBodies].flatMap((body) => {
  body.remove();
  return [...body.rows].map((row) => ({ row, batch: body.dataset.batch, text: plain(row.textContent) }));
});
const body = table.createTBody();
const headers = [...table.tHead.rows[0].cells];
const latest = batch.value;

// The controls and the table are both drawn from this. It is kept in the history's entry, so that
// Back and a reload restore the two together. Without a pick, the page shows the latest iteration.
const view = { pick: null, query: "", column: null, sign: 1, limit: PAGE, ...history.state };
const remember = () => history.replaceState(view, "");

function order(first, second) {
  const [a, b] = [first, second].map(({ row }) => row.cells[view.column]);
  if (!("number" in a.dataset)) return view.sign * a.textContent.trim().localeCompare(b.textContent.trim());
  const [x, y] = [a, b].map((cell) => Number(cell.dataset.number));
  // Samples without a reward come last either way.
  return isNaN(x) - isNaN(y) || view.sign * (x - y) || 0;
}

function show(change) {
  Object.assign(view, { limit: PAGE, ...change });
  // A longer run may no longer hold the iteration that was picked.
  if (![...batch.options].some((option) => option.value === view.pick)) view.pick = null;
  batch.value = view.pick ?? latest;
  if (search.value !== view.query) search.value = view.query;
  for (const header of headers) {
    header.ariaSort = header.cellIndex !== view.column ? null : view.sign > 0 ? "ascending" : "descending";
  }

  const query = plain(view.query);
  const matches = samples.filter(({ text }) => text.includes(query));
  const found = matches.filter((sample) => ["all", sample.batch].includes(batch.value));
  if (view.column !== null) found.sort(order);
  body.replaceChildren(...found.slice(0, view.limit).map(({ row }) => row));
  count.textContent = `Showing ${body.rows.length} of ${found.length}`;
  more.hidden = found.length <= view.limit;
  elsewhere.hidden = !query || matches.length === found.length;
  elsewhere.textContent = `Show ${matches.length - found.length} more from the rest of the run`;
  remember();
}

batch.onchange = () => show({ pick: batch.value });
search.oninput = () => show({ query: search.value });
elsewhere.onclick = () => {
  show({ pick: "all" });
  batch.focus();
};
for (const [column, header] of headers.entries()) {
  header.firstChild.onclick = () => show({ column, sign: view.column === column ? -view.sign : 1 });
}
more.onclick = () => {
  const next = view.limit;
  show({ limit: next + 2 * PAGE });
  // The keyboard goes on at the first new row.
  Object.assign(body.rows[next], { tabIndex: -1 }).focus();
};
// A jump link makes an entry of its own.
onhashchange = remember;
show(view);

// A running run's page follows it, unless a reload would change the rows under the reader's eyes.
function follow() {
  const isChanged = view.pick || view.query || view.column !== null || view.limit > PAGE;
  const { top, bottom } = table.getBoundingClientRect();
  const isRead = top < innerHeight / 2 && bottom > 0 && scrollY > 0;
  if (!isChanged && !isRead && !document.querySelector("details[open]")) location.reload();
}
if (document.getElementById("status").dataset.status === "Running") setInterval(follow, 30000);
