// Names come from users, so they are only ever set as text.
const sections = new Map();
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
// From the origin, since fetch refuses an address that still holds a login.
const get = (path) => fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(3000) });

async function repeat(everyMs, work, failed = () => {}) {
  for (;;) {
    await Promise.all([pause(everyMs), document.hidden || work().catch(() => (failed(), pause(500)))]);
  }
}

function sectionOf(name) {
  if (!sections.has(name)) {
    const section = document.querySelector("template").content.firstElementChild.cloneNode(true);
    section.querySelector("h2").textContent = name;
    document.querySelector("main").append(section);
    sections.set(name, section);
    const image = section.querySelector("img");
    repeat(100, async () => {
      const reply = await get(`view.jpg?camera=${encodeURIComponent(name)}`);
      if (reply.status !== 200) return;
      const old = image.src;
      image.src = URL.createObjectURL(await reply.blob());
      image.hidden = false;
      URL.revokeObjectURL(old);
    });
  }
  return sections.get(name);
}

function show(section, status, figures, objects) {
  section.dataset.status = status;
  section.querySelector(".status").textContent = status.replace("_", " ");
  section.querySelector(".figures").textContent = figures;
  section.querySelector(".objects").textContent = objects;
}

const summary = document.getElementById("summary");
repeat(500, async () => {
  const health = await (await get("health")).json();
  const parts = [health.status, ...health.pipelines];
  if (health.recording) parts.push(`recording ${health.recording.status.replace("_", " ")}`);
  if (health.mavlink) parts.push(`MAVLink ${health.mavlink.status.replace("_", " ")}`);
  summary.textContent = parts.join(" · ");
  for (const [name, camera] of Object.entries(health.cameras)) {
    const figures = camera.fault ??
      `${camera.width}×${camera.height} · ${camera.fps.toFixed(1)} FPS · latency ${camera.latency_p50_ms ?? "-"} ms` +
      ` (p99 ${camera.latency_p99_ms ?? "-"}) · ${camera.dropped} dropped`;
    const objects = Object.entries(camera.objects).map(([label, count]) => `${count} ${label}`);
    show(sectionOf(name), camera.status, figures, objects.join(", "));
  }
}, () => {
  summary.textContent = "The daemon does not answer";
  for (const section of sections.values()) show(section, "unknown", "", "");
});
