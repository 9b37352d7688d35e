// Which part of the picture is in view: drag, wheel and pinch, and following the step.
import { clamp } from "./dom.js";

/** Pixels to a point of the picture: where its text gets too small, and where it reads well. */
const TOO_SMALL = 0.55;
const READABLE = 0.85;
const LARGEST_FIT = 2.2;

export class Camera {
  #pointers = new Map();
  #press = null;
  /** The centre and the scale, or null while the whole picture is shown. */
  #view = null;
  #zoomedByHand = false;

  constructor(stage, onTap) {
    this.stage = stage;
    // Kept, since asking for it would make the browser lay a new picture out twice.
    this.size = stage.getBoundingClientRect();
    new ResizeObserver(([{ contentRect }]) => {
      this.size = contentRect;
      this.#draw();
    }).observe(stage);
    stage.onpointerdown = (event) => {
      if (event.button !== 0) return;
      stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, { x: event.x, y: event.y });
      this.#press = this.#pointers.size === 1 ? { x: event.x, y: event.y, on: event.target } : null;
    };
    stage.onpointermove = (event) => this.#move(event);
    stage.onpointerup = stage.onpointercancel = (event) => {
      this.#pointers.delete(event.pointerId);
      if (this.#press && event.type === "pointerup") onTap(this.#press.on);
      this.#press = null;
    };
    stage.onwheel = (event) => {
      // In a notebook the wheel scrolls past the lab, until that is clicked.
      const passing = stage.closest(".embedded:not(:focus-within)") && !event.ctrlKey;
      if (passing) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 500)), event);
    };
  }

  /** Look at a new picture from the same place. */
  watch(svg) {
    this.svg = svg;
    const { width, height } = svg.viewBox.baseVal;
    this.whole = { width, height };
    this.#draw();
  }

  get #fitted() {
    const { width, height } = this.whole;
    const scale = Math.min(this.size.width / width, this.size.height / height);
    return { x: width / 2, y: height / 2, scale: Math.min(scale, LARGEST_FIT) };
  }

  get #now() {
    return this.#view ?? this.#fitted;
  }

  #draw() {
    if (!this.svg || !this.size.width) return;
    const { x, y, scale } = this.#now;
    const [width, height] = [this.size.width / scale, this.size.height / scale];
    this.svg.setAttribute("viewBox", `${x - width / 2} ${y - height / 2} ${width} ${height}`);
  }

  #look(view) {
    this.#view = view;
    this.#draw();
  }

  #inPicture({ x, y }) {
    return new DOMPoint(x, y).matrixTransform(this.svg.getScreenCTM().inverse());
  }

  fit() {
    this.#zoomedByHand = false;
    this.#look(null);
  }

  pan(right, down) {
    const { x, y, scale } = this.#now;
    this.#look({ x: x - right / scale, y: y - down / scale, scale });
  }

  zoom(factor, pointer) {
    const now = this.#now;
    const held = pointer ? this.#inPicture(pointer) : now;
    const scale = clamp(now.scale * factor, this.#fitted.scale / 4, 8);
    const toward = (axis) => held[axis] - ((held[axis] - now[axis]) * now.scale) / scale;
    this.#zoomedByHand = true;
    this.#look({ x: toward("x"), y: toward("y"), scale });
  }

  #move(event) {
    const before = this.#pointers.get(event.pointerId);
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!before || (this.#press && distance(event, this.#press) < 5)) return;
    this.#press = null;
    const other = [...this.#pointers.values()].find((pointer) => pointer !== before);
    const share = other ? 0.5 : 1;
    this.pan(share * (event.x - before.x), share * (event.y - before.y));
    if (other) {
      const middle = { x: (event.x + other.x) / 2, y: (event.y + other.y) / 2 };
      this.zoom(distance(event, other) / Math.max(distance(before, other), 1), middle);
    }
    this.#pointers.set(event.pointerId, { x: event.x, y: event.y });
  }

  /** Bring some parts into view, large enough to be read. */
  follow(groups) {
    if (!groups.length || !this.size.width) return;
    const frames = groups.map((group) => group.getBoundingClientRect());
    const span = (pick, side) => pick(...frames.map((frame) => frame[side]));
    const [left, right] = [span(Math.min, "left"), span(Math.max, "right")];
    const [top, bottom] = [span(Math.min, "top"), span(Math.max, "bottom")];
    const stage = this.stage.getBoundingClientRect();
    const seen =
      left >= stage.left && right <= stage.right && top >= stage.top && bottom <= stage.bottom;
    const tooSmall = this.#now.scale < TOO_SMALL && !this.#zoomedByHand;
    if (seen && !tooSmall) return;
    const { x, y } = this.#inPicture({ x: (left + right) / 2, y: (top + bottom) / 2 });
    const scale = tooSmall ? READABLE : this.#now.scale;
    const inside = (centre, room, whole) =>
      room >= whole ? whole / 2 : clamp(centre, room / 2, whole - room / 2);
    this.#look({
      x: inside(x, stage.width / scale, this.whole.width),
      y: inside(y, stage.height / scale, this.whole.height),
      scale,
    });
  }
}
