// The player and the timeline that every page shares. Names are only ever set as text.
const byId = id => document.getElementById(id);
const say = (id, text) => { byId(id).textContent = text; };
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const isTyping = event => event.target.matches("select, input:not([type=checkbox])");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// One panel: a lane for each class, from `since` to `until` seconds.
class Timeline {
  constructor(parent, panel, onSeek, onChoose) {
    Object.assign(this, panel, {onChoose, element: add(parent, "div", {className: "panel"})});
    this.element.onclick = event => event.target.closest(".bar") || onSeek(this.timeAt(event));
  }

  timeAt(event) {
    const box = this.element.getBoundingClientRect();
    return this.since + clamp((event.clientX - box.left) / box.width, 0, 1) * (this.until - this.since);
  }

  place(element, start, end = start) {
    const percent = time => 100 * clamp((time - this.since) / (this.until - this.since), 0, 1);
    Object.assign(element.style, {left: `${percent(start)}%`, width: `${percent(end) - percent(start)}%`});
  }

  // `lanes` lists those to draw even if they are empty.
  draw(bars, shaded, lanes = [], laneOf = bar => bar.label) {
    const shown = bars.filter(bar => bar.end >= this.since && bar.start <= this.until);
    this.element.replaceChildren();
    this.buttons = new Map();
    for (const span of shaded) this.place(add(this.element, "i", {className: "shade"}), ...span);
    for (const name of new Set([...lanes, ...shown.map(laneOf).sort()])) {
      const lane = add(this.element, "div", {className: "lane"});
      add(lane, "b", {textContent: name, title: name});
      for (const bar of shown.filter(bar => laneOf(bar) === name)) {
        const button = add(lane, "button", {className: `bar ${bar.half ?? ""}`, title: bar.title, tabIndex: -1});
        button.dataset.kind = bar.kind;
        button.onclick = () => this.onChoose(bar);
        this.place(button, bar.start, bar.end);
        this.buttons.set(bar, button);
      }
    }
    for (const [time, textContent] of this.ticks) this.place(add(this.element, "span", {className: "tick", textContent}), time);
    this.playhead = add(this.element, "i", {className: "playhead", hidden: true});
  }

  show(time) {
    this.playhead.hidden = !(this.since <= time && time <= this.until);
    this.place(this.playhead, time);
  }

  highlight(chosen) {
    for (const [bar, button] of this.buttons) button.classList.toggle("chosen", bar === chosen);
  }
}

// The video, on its recording's clock. What is loaded may be a clip that begins at `offset`.
class Player {
  constructor(onTime) {
    Object.assign(this, {onTime, video: document.querySelector("video"), offset: 0, rate: 25, span: null, wanted: 0});
    const video = this.video;
    const complain = () => this.link && say("trouble", `This browser cannot play ${decodeURIComponent(this.link.slice(0, 300))}. ` +
      "Either it is no longer there, seen from this page, or the browser lacks its format. H.264 in an .mp4 plays nearly everywhere.");
    video.onerror = complain;
    video.onloadedmetadata = () => video.videoWidth || complain();
    video.ontimeupdate = video.onplay = video.onended = () => this.follow();
    byId("play").onclick = () => this.toggle();
    byId("speed").onchange = () => { video.playbackRate = video.defaultPlaybackRate = byId("speed").value; };
  }

  load({link, offset = 0, rate = 25}) {
    Object.assign(this, {link, offset, rate, span: null});
    say("trouble", "");
    if (link) this.video.src = link;
    else { this.video.removeAttribute("src"); this.video.load(); }
  }

  // When the frame on the screen began.
  get time() {
    return this.video.readyState ? this.offset + Math.floor(this.video.currentTime * this.rate + 0.01) / this.rate : this.wanted;
  }

  seek(time) {
    this.wanted = time = Math.max(time, this.offset);
    // The middle of a frame, since a browser may show either frame at their boundary.
    if (this.link) this.video.currentTime = (Math.floor((time - this.offset) * this.rate + 0.01) + 0.5) / this.rate;
    this.onTime(this.time);
  }

  // Play with a second of lead-in, and then stop or loop.
  play(start, end) {
    this.span = [start, end];
    this.seek(start - 1);
    if (this.link) this.video.play().catch(() => {});  // the error event says why
  }

  follow() {
    const video = this.video;
    cancelAnimationFrame(this.frame);
    this.onTime(this.time);
    if (this.span && video.readyState && !video.seeking && (this.time >= this.span[1] || video.ended)) {
      if (byId("loop").checked) this.play(...this.span);
      else { video.pause(); this.span = null; }
    }
    if (!video.paused) this.frame = requestAnimationFrame(() => this.follow());
  }

  toggle() {
    if (this.video.paused && this.link) this.video.play().catch(() => {});
    else this.video.pause();
  }

  step(direction, event) {
    this.video.pause();
    this.seek(this.time + direction * (event.shiftKey ? 1 : 1 / this.rate));
  }

  changeSpeed(direction) {
    const speed = byId("speed");
    speed.selectedIndex = clamp(speed.selectedIndex + direction, 0, speed.length - 1);
    speed.onchange();
  }

  // Answer the player's keys, and a page's own. `other` gives the action for any key that is not named.
  listen(own, other = () => null) {
    const keys = {
      " ": () => this.toggle(),
      "ArrowLeft": event => this.step(-1, event),
      "ArrowRight": event => this.step(1, event),
      "-": () => this.changeSpeed(-1),
      "+": () => this.changeSpeed(1),
      "=": () => this.changeSpeed(1),
      ...own,
    };
    document.addEventListener("keydown", event => {
      const pressesControl = ["Enter", " "].includes(event.key) && event.target.matches("a, summary, input, button:not(.bar)");
      const isShortcut = event.metaKey || event.ctrlKey !== event.altKey;  // both together are AltGr
      const action = other(event) ?? (!isShortcut && keys[event.key]);
      if (!action || isTyping(event) || pressesControl) return;
      event.preventDefault();
      action(event);
    });
  }
}
