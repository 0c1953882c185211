// The parts of the report that draw on every client's part in every round: the grid, and the views
// of one round and of one client. As markup, a million cells would take the browser many seconds.
"use strict";

const byId = (id) => document.getElementById(id);
const { names, outcomes, rounds } = JSON.parse(byId("data").textContent);
const grid = byId("grid");
const [numberBox, slider] = document.querySelectorAll("#round input");
const clientList = document.querySelector("#client select");
const MOST_UNBOXED_GROUPS = 30;

// A round's `cells` has one letter for each client.
const FIRST_LETTER = "A".charCodeAt(0);
const outcomeOf = (round, client) => outcomes[round.cells.charCodeAt(client) - FIRST_LETTER];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children); // Strings go in as text, never as markup.
  return made;
}

function drawGrid() {
  const width = (grid.width = Math.round(grid.clientWidth * devicePixelRatio));
  const height = (grid.height = Math.round(grid.clientHeight * devicePixelRatio));
  if (!width) return; // Not laid out, as in a hidden frame.
  const pen = grid.getContext("2d");
  const style = getComputedStyle(grid);
  const colours = outcomes.map(({ kind }) => {
    if (!kind) return null;
    pen.fillStyle = style.getPropertyValue(`--${kind}`);
    return pen.fillStyle.match(/\w\w/g).map((hex) => parseInt(hex, 16));
  });
  const columns = spans(rounds.length, width);
  const rows = spans(names.length, height);
  // Where cells outnumber pixels, a pixel is the mean of those that fall on it.
  const sums = new Uint32Array(4 * width * height); // Red, green, blue and the count.
  rounds.forEach((round, column) => {
    const [left, right] = columns[column];
    rows.forEach(([top, bottom], client) => {
      const colour = colours[round.cells.charCodeAt(client) - FIRST_LETTER];
      for (let y = top; colour && y < bottom; y++) {
        for (let at = 4 * (y * width + left); at < 4 * (y * width + right); at += 4) {
          for (let part = 0; part < 3; part++) sums[at + part] += colour[part];
          sums[at + 3]++;
        }
      }
    });
  });
  const image = pen.createImageData(width, height);
  for (let at = 0; at < sums.length; at += 4) {
    for (let part = 0; part < 3; part++) image.data[at + part] = sums[at + part] / sums[at + 3];
    image.data[at + 3] = sums[at + 3] && 255;
  }
  pen.putImageData(image, 0, 0);
}

function spans(count, pixels) {
  const gap = pixels / count >= 6 * devicePixelRatio ? Math.round(devicePixelRatio) : 0;
  return Array.from({ length: count }, (_, index) => {
    const start = Math.floor((index * pixels) / count);
    return [start, Math.max(start + 1, Math.floor(((index + 1) * pixels) / count) - gap)];
  });
}

function cellUnder(event) {
  const box = grid.getBoundingClientRect();
  const nth = (share, count) => Math.min(count - 1, Math.max(0, Math.floor(share * count)));
  return [
    rounds[nth((event.clientX - box.left) / box.width, rounds.length)],
    nth((event.clientY - box.top) / box.height, names.length),
  ];
}

function waveOf(round, wave) {
  const movedOn = new Set(round.waves.slice(wave + 1).flat(2));
  const list = element("ul", "groups");
  for (const group of round.waves[wave]) {
    const lost = (client) => !movedOn.has(client) && outcomeOf(round, client).leavesGroup;
    const broken = group.some((client) => movedOn.has(client) || lost(client));
    const members = group.flatMap((client) => [
      ", ",
      lost(client) ? element("s", "", names[client]) : names[client],
    ]);
    const inWords = broken ? [element("span", "unseen", " (broken)")] : [];
    list.append(element("li", broken ? "broken" : "", ...members.slice(1), ...inWords));
  }
  const heading = wave ? `Regrouping, wave ${wave}` : "Groups";
  const box = element("div", "", list);
  if (list.childElementCount > MOST_UNBOXED_GROUPS) {
    Object.assign(box, { className: "scroll", tabIndex: 0, role: "group", ariaLabel: heading });
  }
  return [element("h4", "", `${heading} (${list.childElementCount})`), box];
}

const item = (term, text) => element("li", "", element("b", "", term), `: ${text}`);

// Such as "rounds 1–3, 7".
function roundsInWords(some) {
  const ranges = [];
  for (const { number } of some) {
    if (ranges.at(-1)?.[1] === number - 1) ranges.at(-1)[1] = number;
    else ranges.push([number, number]);
  }
  const spans = ranges.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return `${some.length === 1 ? "round" : "rounds"} ${spans.join(", ")}`;
}

// `number` is whatever the box holds: NaN for text, or a fraction.
function showRound(number) {
  const round = rounds[number - rounds[0].number];
  numberBox.ariaInvalid = String(!round);
  if (!round) {
    const absent = Number.isInteger(number) ? `Round ${number} is not on this page` : "That is no round's number";
    byId("facts").replaceChildren(element("p", "doubt", `${absent}. The page has ${roundsInWords(rounds)}.`));
    byId("groups").replaceChildren();
    return;
  }
  slider.value = number;
  if (numberBox.valueAsNumber !== number) numberBox.value = number;
  const leftOut = outcomes
    .filter((outcome) => outcome.isReason)
    .map((outcome) => [outcome.words, names.filter((_, client) => outcomeOf(round, client) === outcome)])
    .filter(([, clients]) => clients.length)
    .map(([words, clients]) => item(words, clients.join(", ")));
  byId("facts").replaceChildren(
    element("h3", "", `Round ${number}`),
    ...round.facts.map((fact) => element("p", "", fact)),
  );
  byId("groups").replaceChildren(
    ...(leftOut.length ? [element("h4", "", "Not counted"), element("ul", "", ...leftOut)] : []),
    ...round.waves.flatMap((_, wave) => waveOf(round, wave)),
    element("p", "quiet", `Model after round ${number}: `, element("code", "", round.model)),
  );
}

function showClient(client) {
  clientList.selectedIndex = client;
  const told = outcomes
    .map((outcome) => [outcome.words, rounds.filter((round) => outcomeOf(round, client) === outcome)])
    .filter(([, some]) => some.length)
    .map(([words, some]) => item(words, roundsInWords(some)));
  byId("client-rounds").replaceChildren(
    element("h3", "", `${names[client]} in ${roundsInWords(rounds)}`),
    element("ul", "", ...told),
  );
}

// The choices go with the page's place in the browser's history, so Back finds them again.
function remember() {
  history.replaceState({ round: slider.valueAsNumber, client: clientList.value }, "");
}

function recall() {
  const { round, client } = history.state ?? {};
  showRound(rounds.some(({ number }) => number === round) ? round : rounds.at(-1).number);
  showClient(Math.max(0, names.indexOf(client)));
}

function point(event) {
  const [round, client] = cellUnder(event);
  byId("pointed").textContent = `Round ${round.number}, ${names[client]}: ${outcomeOf(round, client).words}`;
  if (event.type !== "click") return;
  showRound(round.number);
  showClient(client);
  remember();
}

function followLink({ target }) {
  if (target.dataset.round) showRound(Number(target.dataset.round));
  if (target.dataset.client) showClient(names.indexOf(target.dataset.client));
  if (target.closest("a")) remember();
}

for (const name of names) clientList.add(new Option(name));
for (const view of document.querySelectorAll(".view")) view.hidden = false;
for (const chooser of [numberBox, slider]) chooser.addEventListener("input", () => showRound(chooser.valueAsNumber));
clientList.addEventListener("input", () => showClient(clientList.selectedIndex));
grid.addEventListener("pointermove", point);
grid.addEventListener("click", point);
addEventListener("click", followLink);
addEventListener("change", remember);
// A link within the page makes a new place in the history, which has no choices yet.
addEventListener("popstate", () => (history.state ? recall() : remember()));
new ResizeObserver(drawGrid).observe(grid);
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", drawGrid);
recall();
