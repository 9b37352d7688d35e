// Where states come from. A connection has the latest `state`, and `send(request)`, which gives
// a promise of why the request was refused, or of null. It calls `onstate` and `onlink`.

const LOST = "The connection to Python is lost, so this changed nothing.";

/** What the server's socket and the notebook's channel share: an answer for each request. */
export class Channel {
  #waiting = new Map();

  constructor(state, post) {
    Object.assign(this, { state, post });
  }

  send(request) {
    const id = Math.random().toString(36);
    return new Promise((resolve) => {
      this.#waiting.set(id, resolve);
      this.post({ ...request, id });
    });
  }

  receive({ state, id, refusal }) {
    if (state) this.onstate((this.state = state));
    this.#waiting.get(id)?.(refusal ?? null);
    this.#waiting.delete(id);
  }

  abandon() {
    for (const id of this.#waiting.keys()) this.receive({ id, refusal: LOST });
  }
}

/** The lab's server. It holds all the state, so a new socket goes on where the last one ended. */
export function overSocket(state) {
  let socket;
  const channel = new Channel(state, (request) => {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(request));
    else if (socket.readyState !== WebSocket.CONNECTING) channel.abandon();
    else socket.addEventListener("open", () => channel.post(request));
  });
  const connect = () => {
    socket = new WebSocket(`ws://${location.host}/socket`);
    socket.onopen = () => channel.onlink(true);
    socket.onmessage = ({ data }) => channel.receive(JSON.parse(data));
    socket.onclose = () => {
      channel.onlink(false);
      channel.abandon();
      setTimeout(connect, 1000);
    };
  };
  connect();
  return channel;
}

/** States that were saved in the page. It can move among them, and do nothing else. */
export function overRecording(states) {
  let [at, running] = [0, false];
  const last = states.length - 1;
  const distance = (k, text) => Math.abs(states[k].lab.timeline.updates - Number(text));
  const recording = {
    state: states[0],
    async send({ do: action, text }) {
      if (action === "tick") await new Promise((resolve) => setTimeout(resolve, 700));
      if (action === "go") {
        at = [...states.keys()].reduce((a, b) => (distance(b, text) < distance(a, text) ? b : a));
      }
      if (action === "run" && at === last) at = 0;
      if (action === "undo") at = Math.max(at - 1, 0);
      if (action === "apply" || (action === "tick" && running)) at = Math.min(at + 1, last);
      running = action === "run" || (action === "tick" && running && at < last);
      const lab = { ...states[at].lab, running, canUndo: at > 0 };
      recording.onstate((recording.state = { ...states[at], lab }));
      return null;
    },
  };
  return recording;
}
