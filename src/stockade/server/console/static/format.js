// Figures and times, as people read them.

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const number = bytes / 1024 ** power;
  return `${Number(number.toFixed(number < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours) return minutes ? `${hours} h ${minutes} min` : `${hours} h`;
  return minutes ? `${minutes} min ${String(whole % 60).padStart(2, "0")} s` : `${whole} s`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 1)} ms`;
  return seconds < 60 ? `${seconds.toFixed(1)} s` : span(seconds);
}

export const count = (number, one, many = `${one}s`) => `${number.toLocaleString()} ${number === 1 ? one : many}`;

const two = (...numbers) => numbers.map((number) => String(number).padStart(2, "0"));

// In local time, and in the one form that the server's search knows.
export function moment(time) {
  const date = new Date(time);
  return `${two(date.getFullYear(), date.getMonth() + 1, date.getDate()).join("-")} ${clock(time)}`;
}

export function clock(time) {
  const date = new Date(time);
  return two(date.getHours(), date.getMinutes(), date.getSeconds()).join(":");
}
