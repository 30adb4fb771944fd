// What the other scripts share. They all run as one, in the order that page.html gives.

const SPAN = 10; // seconds across the picture, over which gaps are also counted
const SILENCE = 3000; // milliseconds without a frame, after which the server counts as hung
const SHARES = [1, 0.25, 0.75, 0.5]; // of the limit, so that a burst's answers end at different times
const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // a proxy may add a prefix

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
const show = (id, text) => { if ($(id).textContent !== `${text}`) $(id).textContent = text; };
const count = (number) => number.toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const colour = (request) => `oklch(0.5 0.17 ${(260 + 137.5 * request) % 360})`; // all dark enough for white, and neighbours apart
