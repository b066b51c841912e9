// Finished timelines, for the report and for a notebook: click to play, and step through the bars of one kind.
const videos = JSON.parse(byId("data").textContent), sections = document.querySelectorAll("section");
const allBars = videos.flatMap(own => own.bars.map(bar => Object.assign(bar, {video: own})));
const filters = ["part", "kind", "label"].map(byId);
const wanted = {
  "errors": bar => bar.kind === "missed" || bar.is_false,
  "false": bar => bar.is_false,
  "detections": bar => bar.score !== null,
};
let current = null, chosen = null;
const player = new Player(time => current?.timelines.forEach(timeline => timeline.show(time)));

function draw(own) {
  sections[videos.indexOf(own)].hidden = false;
  own.timelines ??= own.panels.map(panel => {
    const timeline = new Timeline(sections[videos.indexOf(own)], panel, time => goTo(own, time), choose);
    timeline.draw(own.bars, own.shaded);
    return timeline;
  });
}

function goTo(own, time, bar = null) {
  if (own !== current) {
    current?.timelines.forEach(timeline => { timeline.show(NaN); timeline.highlight(null); });
    draw(current = own);
    player.load(own);
    if (!own.link && !player.video.hidden) say("trouble", "This input's video was not found.");
  }
  chosen = bar;
  player.span = null;
  own.timelines.forEach(timeline => timeline.highlight(bar));
  say("now", own.name + (bar ? `: ${bar.title}` : ""));
  player.seek(time);
  count();
}

// The address keeps the place, so a reload comes back to it. A notebook's frame has no address.
function remember() {
  const place = [videos.indexOf(current), player.wanted.toFixed(2), allBars.indexOf(chosen), ...filters.map(own => own.selectedIndex)];
  if (location.protocol !== "about:") history.replaceState(null, "", `#at=${place}`);
}

function listed() {
  const [part, kind, label] = filters.map(own => own.value), test = wanted[kind] ?? (bar => bar.kind === kind);
  const bars = allBars.filter(bar => bar.video.part === part && test(bar) && (!label || bar.label === label));
  return kind === "detections" ? bars.sort((first, second) => first.score - second.score) : bars;
}

function count() {
  const bars = listed(), place = bars.indexOf(chosen);
  say("count", place < 0 ? `${bars.length} in all` : `${place + 1} of ${bars.length}`);
  remember();
}

function choose(bar) {
  goTo(bar.video, bar.start, bar);
  player.play(bar.start, bar.end);
}

// The player sticks to the top of the window, so a bar must be brought out from under it.
function reveal(bar) {
  const button = bar.video.timelines.map(timeline => timeline.buttons.get(bar)).find(Boolean);
  button.style.scrollMargin = `${byId("player").offsetHeight + 70}px 0 3rem`;
  button.scrollIntoView({block: "nearest"});
  button.focus({preventScroll: true});
}

function step(by) {
  const bars = listed(), bar = bars[clamp(bars.indexOf(chosen) + by, 0, bars.length - 1)];
  if (bar) { choose(bar); reveal(bar); }
}

byId("next").onclick = () => step(1);
byId("previous").onclick = () => step(-1);
for (const own of filters) own.onchange = count;
// A count in the report's tables starts a walk through what it counts.
for (const button of document.querySelectorAll("[data-show]")) button.onclick = () => {
  JSON.parse(button.dataset.show).forEach((value, place) => { filters[place].value = value; });
  chosen = null;
  step(1);
};
player.listen({"n": () => step(1), "p": () => step(-1), "l": () => byId("loop").click()});

videos.forEach((own, place) => sections[place].hidden || draw(own));
const [video = 0, time = 0, bar = -1, ...selected] = location.hash.match(/^#at=(.*)/)?.[1].split(",").map(Number) ?? [];
selected.forEach((index, place) => { filters[place].selectedIndex = index; });
goTo(videos[video] ?? videos[0], time, allBars[bar] ?? null);
if (chosen) reveal(chosen);
