// The labelling page. The table on the disk is the truth: this page holds one stretch of it, and sends back each change.
const token = new URLSearchParams(location.search).get("token");
const ask = (path, options) => fetch(`${path}?token=${encodeURIComponent(token)}`, options);
const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const clips = new Map();  // A promise of each clip's address: the one on the screen, and the next
let stretch = null, timeline = null, chosen = null, undone = [], classes = [], subjects = [""];
let changes = 0, saved = 0, saving = null, isLoading = true;

const player = new Player(time => {
  if (isLoading) return;
  timeline.show(time);
  say("clock", `${time.toFixed(2)} s`);
  if (time > stretch.end - 0.5) stretch.mayFinish = true;
  for (const bar of stretch.bars.filter(bar => bar.isOpen)) {
    const before = bar.end, isWaiting = bar.start === stretch.start && bar.end - bar.start < 1.5 / player.rate;
    if (time < bar.start - 1 / player.rate && !isWaiting) {  // a loop, or a jump back: it ends where it had reached
      bar.isOpen = false;
      draw();
      save();
      continue;
    }
    bar.end = Math.max(now(), Math.min(bar.start + 1 / player.rate, stretch.end));
    timeline.place(timeline.buttons.get(bar), bar.start, bar.end);
    if (Math.floor(2 * before) !== Math.floor(2 * bar.end)) save();  // so that a closed tab loses half a second at most
  }
});

const inside = time => clamp(+time.toFixed(3), stretch.start, stretch.end);
// The last frame of a recording cannot be passed, so it stands for the end.
const now = () => player.video.ended ? stretch.end : inside(player.time);
const laneOf = bar => bar.subject ? `${bar.label} (${bar.subject})` : bar.label;
const openBar = label => stretch.bars.find(bar => bar.isOpen && bar.label === label && bar.subject === byId("subject").value);

// Saving

function save() {
  changes++;
  say("status", "Saving…");
  return saving ??= send().finally(() => { saving = null; });
}

async function send() {
  while (saved < changes) {
    const sending = changes, {number, version, done, bars} = stretch;
    const response = await ask(`stretches/${number}`, {method: "PUT", body: JSON.stringify({version, done, bars}), keepalive: bars.length < 200})
      .catch(() => null);
    if (response?.ok) {
      Object.assign(stretch, await response.json());
      saved = sending;
      say("trouble", "");
    } else if (response?.status === 409) {
      saved = changes;
      await show(number);
      say("trouble", "This stretch was changed elsewhere. That version is shown, without your last change.");
    } else {
      say("status", "Not saved");
      say("trouble", `${response ? await response.text() : "The command has stopped. Run it again."} Keep this tab open, and it will save.`);
      await new Promise(resolve => setTimeout(resolve, 1000));
    }
  }
  say("status", "Saved");
  showProgress();
}

// Drawing

function showProgress() {
  const {number, count, finished, done} = stretch;
  say("progress", `Stretch ${number + 1} of ${count}${done ? " is done" : ""}. ` +
    (finished === count ? "All are done: you can close this page, and stop the command." : `${finished} done so far.`));
  byId("reopen").hidden = !done;
}

function draw() {
  for (const bar of stretch.bars) {
    bar.kind = bar.isOpen ? "still going" : stretch.proposed && !stretch.done ? "proposed" : "detected";
    bar.title = `${laneOf(bar)}, ${bar.start.toFixed(2)} to ${bar.end.toFixed(2)} s`;
  }
  const lanes = subjects.length > 1 || subjects[0] || classes.length > 12 ? [] : classes;
  timeline.draw(stretch.bars, [[timeline.since, stretch.start], [stretch.end, timeline.until]], lanes, laneOf);
  for (const [bar, button] of timeline.buttons) {
    for (const edge of ["start", "end"]) add(button, "span", {className: `edge ${edge}`, onpointerdown: event => drag(event, bar, edge)});
  }
  timeline.highlight(chosen);
  timeline.show(player.time);
  say("now", chosen?.title ?? "");
  byId("classes").replaceChildren();
  classes.forEach((label, place) => {
    const button = add(byId("classes"), "button", {onclick: event => mark(label, event.shiftKey), ariaPressed: Boolean(openBar(label))});
    if (KEYS[place]) add(button, "kbd", {textContent: KEYS[place]});
    button.append(` ${label}`);
  });
  if (!classes.length) say("classes", "Add a class to begin.");
}

async function fetched(path) {
  const response = await ask(path);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

function clip(number) {
  if (!clips.has(number)) clips.set(number, fetched(`clips/${number}`).then(response => response.blob()).then(URL.createObjectURL));
  return clips.get(number).catch(error => { clips.delete(number); throw error; });
}

async function show(number, andPlay = false) {
  isLoading = true;
  player.video.pause();
  say("status", "Loading…");
  try {
    const next = await (await fetched(`stretches/${number}`).catch(() => fetched("stretches/next"))).json();
    let fault = "";
    const link = await clip(next.number).catch(error => { fault = `${error.message} Page Down passes over it.`; });
    [stretch, chosen, undone] = [next, null, []];
    classes = [...new Set([...classes, ...stretch.classes])];
    subjects = stretch.subjects;
    const subject = byId("subject").value;
    byId("subject").replaceChildren(...subjects.map(name => new Option(name || "nobody", name, false, name === subject)));
    byId("subjects").hidden = subjects.length < 2;
    byId("lanes").replaceChildren();
    timeline = new Timeline(byId("lanes"), stretch.panel, time => player.seek(time), bar => select(bar, false));
    player.load({link, offset: stretch.panel.since, rate: stretch.rate});
    player.seek(stretch.start);
    say("name", stretch.video);
    say("trouble", fault);
    say("status", "Saved");
    history.replaceState(null, "", `#${stretch.number + 1}`);
    draw();
    showProgress();
    if (andPlay) player.play(stretch.start, stretch.end);
    for (const [own, address] of clips) if (Math.abs(own - stretch.number) > 1) { address.then(URL.revokeObjectURL); clips.delete(own); }
    if (stretch.number + 1 < stretch.count) clip(stretch.number + 1).catch(() => {});  // it is asked for again when it is due
  } catch (error) {
    say("trouble", error instanceof TypeError ? "The command has stopped. Run it again." : error.message);
  }
  isLoading = !stretch;
}

// Editing

function edit(change) {
  if (isLoading || !player.link) return;
  undone.push(structuredClone({bars: stretch.bars, done: stretch.done}));
  change();
  draw();
  return save();
}

function close(bar) {
  bar.isOpen = false;
  if (player.time <= stretch.start) remove(bar);  // it was over before the stretch began
}

function remove(bar) {
  stretch.bars = stretch.bars.filter(own => own !== bar);
  if (chosen === bar) chosen = null;
}

function mark(label, isPoint) {
  edit(() => {
    const start = now(), subject = byId("subject").value;
    if (!isPoint && openBar(label)) return close(chosen = openBar(label));
    if (start >= stretch.end || (isPoint && player.time < stretch.start - 1 / player.rate)) return;  // it belongs to another stretch
    // A point on the very edge would be taken for a bout that is carried in.
    const moment = inside(Math.max(start, stretch.start + 0.002));
    const times = isPoint ? {start: moment, end: moment} : {start, end: inside(start + 1 / player.rate)};
    stretch.bars.push(chosen = {label, subject, ...times, isOpen: !isPoint});
  });
}

function move(bar, edge, time) {
  const frame = 1 / player.rate;
  if (bar.start === bar.end) bar.start = bar.end = inside(time);
  else bar[edge] = inside(edge === "start" ? Math.min(time, bar.end - frame) : Math.max(time, bar.start + frame));
  bar.isOpen = false;
}

function drag(event, bar, edge) {
  const handle = event.target, moved = {...bar};
  player.video.pause();
  handle.setPointerCapture(event.pointerId);
  handle.onpointermove = event => {
    player.seek(timeline.timeAt(event));
    move(moved, edge, player.time);
    timeline.place(timeline.buttons.get(bar), moved.start, moved.end);
  };
  handle.onpointerup = () => {
    handle.onpointermove = null;
    if (moved[edge] !== bar[edge]) edit(() => Object.assign(chosen = bar, moved));
  };
}

function select(bar, andSeek) {
  if (!bar) return;
  chosen = bar;
  if (andSeek) player.seek(bar.start);
  draw();
}

function selectNext(by) {
  const bars = stretch.bars.toSorted((first, second) => first.start - second.start);
  select(bars[clamp(bars.indexOf(chosen) + by, 0, bars.length - 1)], true);
}

function undo() {
  if (isLoading || !undone.length) return;
  Object.assign(stretch, undone.pop());
  chosen = null;
  draw();
  save();
}

async function leave(destination, andPlay) {
  if (isLoading) return;
  const before = stretch;
  isLoading = true;
  await saving;
  if (stretch === before) await show(destination(), andPlay && stretch.finished < stretch.count);
}

function finish(event) {
  if (isLoading || !player.link || event.repeat) return;
  if (!stretch.mayFinish && !stretch.done) {
    stretch.mayFinish = true;
    return say("trouble", "You have not seen this stretch to its end. If it is done all the same, press Enter again.");
  }
  edit(() => {
    for (const bar of stretch.bars.filter(bar => bar.isOpen)) Object.assign(bar, {end: stretch.end, isOpen: false});
    stretch.done = true;
  });
  leave(() => stretch.next, true);
}

const turn = by => leave(() => clamp(stretch.number + by, 0, stretch.count - 1));
const actions = {
  finish, undo,
  reopen: () => edit(() => { stretch.done = false; }),
  erase: () => chosen && edit(() => remove(chosen)),
  previous: () => turn(-1),
  next: () => turn(1),
};
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
// A click must not take the keys away from the page.
document.addEventListener("mousedown", event => event.target.closest("button") && event.preventDefault());
byId("subject").onchange = () => { byId("subject").blur(); draw(); };
byId("speed").addEventListener("change", () => byId("speed").blur());
byId("loop").onchange = () => { byId("loop").blur(); player.play(stretch.start, stretch.end); };
byId("new").onsubmit = event => {
  event.preventDefault();
  const input = byId("new").elements[0], label = input.value.trim();
  if (label && !label.startsWith("[") && !classes.some(own => own.toLowerCase() === label.toLowerCase())) classes.push(label);
  input.value = "";
  input.blur();
  draw();
};
window.onfocus = window.onblur = () => { byId("focus").hidden = document.hasFocus(); };  // as in a notebook
window.onfocus();
window.onbeforeunload = event => { if (saved < changes) event.preventDefault(); };

player.listen({
  "Enter": finish,
  "PageUp": actions.previous,
  "PageDown": actions.next,
  "Delete": actions.erase,
  "Backspace": actions.erase,
  "Home": () => player.play(stretch.start, stretch.end),
  "ArrowUp": () => selectNext(-1),
  "ArrowDown": () => selectNext(1),
  "[": () => chosen && edit(() => move(chosen, "start", now())),
  "]": () => chosen && edit(() => move(chosen, "end", now())),
  ".": () => { byId("subject").selectedIndex = (byId("subject").selectedIndex + 1) % subjects.length; draw(); },
}, event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return !event.altKey && event.key.toLowerCase() === "z" ? undo : null;
  // A digit is known by its place on the keyboard, since Shift changes its character.
  const key = event.code.match(/^Digit(\d)$/)?.[1] ?? event.key.toLowerCase(), label = key.length === 1 && classes[KEYS.indexOf(key)];
  return label ? () => event.repeat || mark(label, event.shiftKey) : null;
});
show(/^#\d+$/.test(location.hash) ? location.hash.slice(1) - 1 : "next");
