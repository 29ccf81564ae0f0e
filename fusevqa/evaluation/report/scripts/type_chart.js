// The chart of two systems' difference by question type. Numbers arrive as formatted strings.

const negateNumber = (text) => text.replace(/^[+-]/, (sign) => sign === "+" ? "-" : "+");
const negateInterval = ([low, high]) => [negateNumber(high), negateNumber(low)];

// Returns the comparison `first` minus `second`, which are system indices.
function getComparison(first, second) {
  const pair = pageData.typeChart.pairs.find(({ systems }) =>
    systems.includes(first) && systems.includes(second));
  return pair.systems[0] === first ? pair : {
    ...pair,
    overall: negateNumber(pair.overall),
    interval: negateInterval(pair.interval),
    differences: pair.differences.map(negateNumber),
    intervals: pair.intervals?.map(negateInterval),
  };
}

// The track spans -maxMagnitude to +maxMagnitude.
function createSegment(className, from, to, maxMagnitude) {
  const segment = createElement("span", className);
  segment.style.left = `${50 + 50 * Math.min(from, to) / maxMagnitude}%`;
  segment.style.right = `${50 - 50 * Math.max(from, to) / maxMagnitude}%`;
  return segment;
}

function renderTypeRow({ name, count, difference, interval, scores }, systems, maxMagnitude) {
  const isSignificant = interval && interval[0] * interval[1] > 0;
  const bar = createSegment(isSignificant ? "bar" : "bar faded", 0, difference, maxMagnitude);
  bar.style.setProperty("--color", `var(--system-${systems[difference < 0 ? 1 : 0] % 8})`);
  const track = createElement("span", "track with-zero", bar);
  const value = createElement("span", "value", createElement("b", "", difference));
  if (interval) {
    track.append(createSegment("interval", ...interval, maxMagnitude));
    value.append(" ", createElement("small", "", `(${interval.join(" to ")})`));
  }
  const label = createElement("span", "label",
    name || "(none)", createElement("small", "", ` (${count.toLocaleString("en")})`));
  return createElement("div", "row",
    label, track, value, createElement("small", "verdict", scores.join(" vs ")));
}

function renderTypeChart(systems, maxTypes) {
  if (systems[0] === systems[1]) {
    getById("pair-overall").textContent = "Choose two different systems.";
    getById("type-chart").replaceChildren();
    return;
  }
  const { overall, interval, significance, differences, intervals } = getComparison(...systems);
  getById("pair-overall").replaceChildren("Over all types: ", createElement("b", "", overall),
    ` (${interval.join(" to ")}), ${significance}.`);
  getById("with-intervals").hidden = !intervals;
  getById("without-intervals").hidden = Boolean(intervals);
  const rows = pageData.typeChart.types.slice(0, maxTypes).map(([name, count], index) => ({
    name,
    count,
    difference: differences[index],
    interval: intervals?.[index],
    scores: systems.map((system) => pageData.typeChart.scores[system][index]),
  })).sort((first, second) => second.difference - first.difference);
  const bounds = rows.flatMap((row) => row.interval ?? row.difference);
  const maxMagnitude = Math.max(1, ...bounds.map(Math.abs));
  getById("type-chart").replaceChildren(...rows.map((row) => renderTypeRow(row, systems, maxMagnitude)));
}

function initTypeChart(form) {
  // Control names are URL parameters, so renaming one breaks saved links.
  const { first, second, most: maxTypes } = form.elements;
  const topPair = pageData.typeChart.pairs[0].systems;
  [first, second].forEach((select, index) => addOptions(select, pageData.systems, topPair[index]));
  bindForm(form, () =>
    renderTypeChart([first.selectedIndex, second.selectedIndex], maxTypes.value || undefined));
}
