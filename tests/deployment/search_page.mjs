// Uses the example page as a visitor would, and returns what it then shows.

async function until(holds) {
  while (!holds()) await new Promise((resume) => setTimeout(resume, 20));
}

export default async function visit({ sentences, query }) {
  const frame = Object.assign(document.createElement("iframe"), { src: "page/index.html" });
  await new Promise((loaded) => document.body.append(Object.assign(frame, { onload: loaded })));
  const find = (selector) => frame.contentDocument.querySelector(selector);
  await until(() => !find("#status").textContent.startsWith("Loading"));
  find("#sentences").value = sentences.join("\n");
  find("#query").value = query;
  find("button").click();
  await until(() => !/^(Ready|Reading)/.test(find("#status").textContent));
  return {
    status: find("#status").textContent,
    rows: [...find("#results").children].map((row) => [...row.childNodes].map((n) => n.textContent)),
    tags: [...find("#results").querySelectorAll("*")].map((element) => element.localName),
    hosts: frame.contentWindow.performance.getEntries().flatMap(({ name }) => URL.parse(name)?.hostname || []),
  };
}
