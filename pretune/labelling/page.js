// The server keeps the answers. This keeps the screen, and the steps that can be undone.
// Names come from the user's files, so they only ever enter the page as `textContent`.

const NONE_OF_THESE = "(none)";
const SKIPPED = "";
const CLASS_KEYS = "1234567890";
const MOST_MATCHES = 8;
const POLL_MILLISECONDS = 1000;
const LEADS = {
  label: "Correct the wrong guesses, and then confirm the rest.",
  random: "These were all drawn at random, so they narrow the interval of the accuracy.",
  review: "The model doubts these labels, though many are merely hard. Enter keeps an image's label, and a class's key corrects it.",
};
const ENDS = {
  label: "Every image has an answer, or is a near-copy of one that has.",
  random: "No random images are left.",
  review: "No suspect labels are left.",
};

const byId = id => document.getElementById(id);
let status = {classes: []};
let screen = {view: "label", cards: [], at: 0};
let isBusy = true;
let requests = Promise.resolve();
const steps = [];

async function fetched(path, body) {
  const options = body && {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
  const response = await fetch(path, options).catch(() => {
    throw new Error("pretune label has stopped. Start it again, and open its new link. Earlier answers are saved.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Requests that depend on the answers go one at a time, in the order of the keys.
function queued(path, body) {
  const reply = requests.then(() => fetched(path, body));
  requests = reply.catch(() => {});
  return reply;
}

function showError(message) {
  byId("error").textContent = message ?? "";
  byId("error").hidden = !message;
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), {textContent: text});
}

function button(onclick, ...children) {
  const made = Object.assign(document.createElement("button"), {onclick});
  made.append(...children);
  return made;
}

function showStatus(latest) {
  const isSame = JSON.stringify(latest.classes) === JSON.stringify(status.classes);
  status = latest;
  document.title = `${status.title} - pretune label`;
  byId("title").textContent = status.title;
  const encoding = status.is_encoding ? `\nEncoding: ${status.encoded} of ${status.images} images.` : "";
  byId("progress").textContent =
    `${status.answered} of ${status.images} images have an answer, saved in ${status.file}.${encoding}`;
  if (status.failure) showError(status.failure);
  if (isSame) return;
  byId("classes").replaceChildren(...status.classes.map(([name, count], at) => button(
    () => isBusy || answerCurrent(name),
    element("kbd", CLASS_KEYS[at] ?? ""), element("span", name), element("small", count),
  )));
}

async function followEncoding() {
  while (status.is_encoding) {
    await new Promise(resolve => setTimeout(resolve, POLL_MILLISECONDS));
    const wasReady = status.ready;
    showStatus(await queued("status"));
    if (status.ready === wasReady && status.is_encoding) continue;
    if (screen.cards.length) showAccuracy();
    else await nextScreen(screen.view);
  }
}

async function showAccuracy() {
  const found = await fetched("accuracy").catch(() => null);
  const percent = value => `${Math.round(value)}%`;
  byId("interval").hidden = !found;
  if (!found) {
    byId("accuracy").textContent = "Not known yet";
    byId("basis").textContent = "It is judged on the random images among those that you label.";
    return;
  }
  byId("accuracy").textContent = `${percent(found.accuracy)} (${percent(found.low)} to ${percent(found.high)})`;
  byId("basis").textContent =
    `The 95% interval on ${found.images} random image${found.images > 1 ? "s" : ""}. Press R to narrow it.`;
  const place = {marginLeft: `${found.low}%`, width: `${found.high - found.low}%`};
  Object.assign(byId("interval").firstElementChild.style, place);
}

function spoken(label) {
  return label === NONE_OF_THESE ? "None of these" : label === SKIPPED ? "Skipped" : label;
}

function figureOf(card) {
  const figure = document.importNode(byId("card").content.firstElementChild, true);
  figure.querySelector("img").src = `images/${card.image}`;
  figure.querySelector("small").textContent = figure.title = card.path;
  figure.onclick = () => moveTo(screen.cards.indexOf(card));
  figure.ondblclick = ACTIONS.zoom;
  return figure;
}

function showScreen() {
  byId("cards").replaceChildren(...screen.cards.map(card => card.figure));
  const isWaiting = status.is_encoding && !screen.cards.length;
  const lead = (screen.cards.length ? LEADS : ENDS)[screen.view];
  byId("lead").textContent = isWaiting ? "The next images are being encoded." : lead;
  byId("other-view").textContent = screen.view === "review" ? "Label new images" : "Review suspect labels";
  showCards();
}

// Under review, the label that stands is the one to confirm, so that no key takes the model's word for the user's.
const proposed = card => card.label ?? card.guess;

function showCards() {
  screen.cards.forEach((card, at) => {
    const isAnswered = card.answer !== undefined;
    const chance = `${Math.round(100 * card.confidence)}%`;
    const remark = card.label === null ? chance : `or ${spoken(card.guess)}? ${chance}`;
    card.figure.classList.toggle("answered", isAnswered);
    card.figure.setAttribute("aria-current", at === screen.at);
    card.figure.querySelector("strong").textContent = spoken(card.answer ?? proposed(card));
    card.figure.querySelector("span").textContent = isAnswered ? "✓" : remark;
  });
  screen.cards[screen.at]?.figure.focus();
}

function moveTo(at) {
  if (screen.cards[at]) screen.at = at;
  showCards();
}

function setBusy(value) {
  isBusy = value;
  byId("cards").setAttribute("aria-busy", value);
}

// Keys do nothing until the new images show, or one press too many would confirm what nobody has seen.
async function nextScreen(view) {
  setBusy(true);
  try {
    const reply = await queued(`screen?view=${view}`);
    const cards = reply.cards.map(card => ({...card, figure: figureOf(card)}));
    await Promise.allSettled(cards.map(card => card.figure.querySelector("img").decode()));
    screen = {view, cards, at: 0};
    showStatus(reply.status);
    showScreen();
    showAccuracy();
  } catch (error) {
    showError(error.message);
  }
  setBusy(false);
}

// A change is a card and its new answer, which is undefined to take it back. One that is not saved shows no tick.
async function saved(changes) {
  const answers = changes.map(([card, answer]) => ({
    image: card.image,
    label: answer ?? card.label,
    is_reviewed: card.label !== null && answer !== undefined,
  }));
  const before = changes.map(([card]) => card.answer);
  changes.forEach(([card, answer]) => card.answer = answer);
  showCards();
  try {
    const latest = await queued("answers", answers);
    showError(null);
    showStatus(latest);
    return true;
  } catch (error) {
    changes.forEach(([card], at) => card.answer = before[at]);
    showError(`That answer is not saved. ${error.message}`);
    showCards();
    return false;
  }
}

const unanswered = () => screen.cards.filter(card => card.answer === undefined);

async function answer(changes) {
  if (!changes.length) return;
  const own = screen;
  const step = {screen, at: screen.at, before: changes.map(([card]) => [card, card.answer])};
  steps.push(step);
  const saving = saved(changes);
  const left = unanswered().map(card => screen.cards.indexOf(card));
  if (left.length) moveTo(left.find(at => at > screen.at) ?? left[0]);
  else setBusy(true);
  if (!await saving) {
    if (steps.includes(step)) steps.splice(steps.indexOf(step), 1);
    if (screen === own) moveTo(step.at);
  }
  if (left.length) return;
  if (unanswered().length) setBusy(false);
  else await nextScreen(own.view === "random" ? "label" : own.view);
}

function answerCurrent(label) {
  const card = screen.cards[screen.at];
  return answer(card ? [[card, label ?? card.answer ?? proposed(card)]] : []);
}

async function undo() {
  const step = steps.pop();
  if (!step) return;
  screen = Object.assign(step.screen, {at: step.at});
  showScreen();
  if (await saved(step.before)) showAccuracy();
  else steps.push(step);
}

function showMatches() {
  const typed = byId("typed").value.trim();
  const names = status.classes.map(([name]) => name);
  const place = name => name.toLowerCase().indexOf(typed.toLowerCase());
  const matches = names.filter(name => place(name) >= 0);
  matches.sort((one, other) => place(one) - place(other) || one.length - other.length);
  const options = matches.slice(0, MOST_MATCHES).map(name => [name, name]);
  if (typed && !matches.some(name => name.length === typed.length)) options.push([typed, `Add the class “${typed}”`]);
  byId("matches").replaceChildren(...options.map(([name, text]) => button(() => {
    byId("naming").close();
    answerCurrent(name);
  }, element("span", text))));
  if (typed) byId("matches").firstElementChild.className = "first";
}

const columns = () => getComputedStyle(byId("cards")).gridTemplateColumns.split(" ").length;

const ACTIONS = {
  confirm: () => answerCurrent(),
  confirmAll: () => answer(unanswered().map(card => [card, proposed(card)])),
  none: () => answerCurrent(NONE_OF_THESE),
  skip: () => screen.view === "review" ? moveTo((screen.at + 1) % screen.cards.length) : answerCurrent(SKIPPED),
  undo,
  zoom: () => document.body.classList.toggle("zoomed"),
  unzoom: () => document.body.classList.remove("zoomed"),
  random: () => nextScreen("random"),
  switchView: () => nextScreen(screen.view === "review" ? "label" : "review"),
  left: () => moveTo(screen.at - 1),
  right: () => moveTo(screen.at + 1),
  up: () => moveTo(screen.at - columns()),
  down: () => moveTo(screen.at + columns()),
  name() {
    if (!screen.cards.length) return;
    byId("typed").value = "";
    showMatches();
    byId("naming").showModal();
  },
};
const KEYS = {
  "enter": "confirm", " ": "confirm", "a": "confirmAll", "n": "none", "s": "skip", "u": "undo", "z": "zoom",
  "escape": "unzoom", "r": "random", "v": "switchView", "/": "name",
  "arrowleft": "left", "arrowright": "right", "arrowup": "up", "arrowdown": "down",
};

function actionFor(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return key === "z" && !event.altKey ? undo : undefined;
  if (event.target.matches("button") && KEYS[key] === "confirm") return undefined;
  // Some keyboards have their digits under Shift.
  const digit = key in KEYS ? "" : /^\d$/.test(key) ? key : event.code.match(/^Digit(\d)$/)?.[1];
  const [name] = (digit && status.classes[CLASS_KEYS.indexOf(digit)]) || [];
  return name ? () => answerCurrent(name) : ACTIONS[KEYS[key]];
}

document.addEventListener("keydown", event => {
  const action = byId("naming").open ? undefined : actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!isBusy && (!event.repeat || event.key.startsWith("Arrow"))) action();
});

byId("naming").addEventListener("keydown", event => {
  const stops = [byId("typed"), ...byId("matches").children];
  const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
  const isChoice = event.key === "Enter" && !event.isComposing && event.target === stops[0];
  if (!(step || isChoice)) return;
  event.preventDefault();
  event.stopPropagation();
  if (step) stops[stops.indexOf(event.target) + step]?.focus();
  else byId("matches").querySelector(".first")?.click();
});
byId("typed").oninput = showMatches;
for (const each of document.querySelectorAll("[data-do]")) each.onclick = () => isBusy || ACTIONS[each.dataset.do]();

try {
  showStatus(await fetched("status"));
  await nextScreen(status.answered < status.images ? "label" : "review");
  await followEncoding();
} catch (error) {
  showError(error.message);
}
