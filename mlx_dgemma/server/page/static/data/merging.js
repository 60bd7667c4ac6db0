// Joins what another tab has stored of a conversation with what this tab has changed in it.

const SETTINGS = ["title", "system", "thinking", "last"];
const bases = new WeakMap(); // by conversation: its outline when this tab last read or wrote it

/** Exchanges are only ever added, and replies only grow or start again, so their lengths tell whether they changed. */
export function outlineOf(record) {
  const sizes = record.exchanges.map(({ reply }) => [
    reply.ending,
    reply.text.length,
    reply.thought.length,
    reply.error,
  ]);
  return { ...record, exchanges: JSON.stringify(sizes) };
}

export function setBase(conversation, outline = outlineOf(conversation)) {
  bases.set(conversation, outline);
}

/** Returns false, and changes nothing, if one tab's messages or system prompt would replace the other's. */
export function merge(conversation, record, isBeingWritten) {
  const [base, mine, theirs] = [bases.get(conversation), outlineOf(conversation), outlineOf(record)];
  const changed = (side, name) => side[name] !== base[name];
  const hasNewExchanges = changed(theirs, "exchanges");
  if (hasNewExchanges && (isBeingWritten || changed(mine, "exchanges"))) return false;
  if (changed(mine, "system") && changed(theirs, "system") && mine.system !== theirs.system) return false;
  for (const name of SETTINGS) if (!changed(mine, name)) conversation[name] = record[name];
  if (isBeingWritten) conversation.last = mine.last;
  if (hasNewExchanges) takeExchanges(conversation, record);
  Object.assign(conversation, { revision: record.revision, updated: Math.max(mine.updated, theirs.updated) });
  setBase(conversation, theirs);
  return true;
}

/** What is the same stays the same object, and so keeps its view, with a selection or a half-made edit. */
function takeExchanges(conversation, { exchanges, last }) {
  const areEqual = (one, other) => JSON.stringify(one) === JSON.stringify(other);
  conversation.last = last;
  conversation.exchanges = exchanges.map((exchange, index) => {
    const known = conversation.exchanges[index];
    if (!areEqual({ ...known, reply: null }, { ...exchange, reply: null })) return exchange;
    if (!areEqual(known.reply, exchange.reply)) known.reply = exchange.reply;
    return known;
  });
}
