// The two parts of the report that hold a value for every client in every round: the grid and the
// view of one round. As markup, a million cells would take the browser many seconds.
"use strict";

const byId = (id) => document.getElementById(id);
const { names, outcomes, rounds } = JSON.parse(byId("data").textContent);
const grid = byId("grid");
const choosers = document.querySelectorAll(".chooser input");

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
    list.append(element("li", broken ? "broken" : "", ...members.slice(1)));
  }
  const heading = wave ? `Regrouping, wave ${wave}` : "Groups";
  return [element("h3", "", `${heading} (${round.waves[wave].length})`), list];
}

function show(number) {
  const round = rounds[number - rounds[0].number];
  if (!round) return;
  for (const chooser of choosers) chooser.value = number;
  const leftOut = outcomes
    .filter((outcome) => outcome.isReason)
    .map((outcome) => [outcome, names.filter((_, client) => outcomeOf(round, client) === outcome)])
    .filter(([, clients]) => clients.length)
    .map(([{ words }, clients]) => element("li", "", element("b", "", words), `: ${clients.join(", ")}`));
  byId("detail").replaceChildren(
    ...round.facts.map((fact) => element("p", "", fact)),
    ...(leftOut.length ? [element("h3", "", "Not counted"), element("ul", "scroll", ...leftOut)] : []),
    ...round.waves.flatMap((_, wave) => waveOf(round, wave)),
    element("p", "quiet", "Model after this round: ", element("code", "", round.model)),
  );
}

function point(event) {
  const [round, client] = cellUnder(event);
  byId("pointed").textContent = `Round ${round.number}, ${names[client]}: ${outcomeOf(round, client).words}`;
  if (event.type === "click") show(round.number);
}

grid.addEventListener("pointermove", point);
grid.addEventListener("click", point);
for (const chooser of choosers) chooser.addEventListener("input", () => show(chooser.valueAsNumber));
byId("rounds").addEventListener("click", ({ target }) => {
  if (target.dataset.round) show(Number(target.dataset.round));
});
new ResizeObserver(drawGrid).observe(grid);
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", drawGrid);
show(rounds.at(-1).number);
