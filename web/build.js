// Builds the script and style that the Python package ships. With --check, fails if those are stale.
import { readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const outdir = "../src/stepscope/output/html/assets";
const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "report" },
    { in: "src/styles/all.css", out: "report" },
  ],
  outdir,
  bundle: true,
  minify: true,
  target: "es2022",
  write: false,
  metafile: true,
  preserveSymlinks: true, // or libraries behind a linked node_modules would not be recognised below
});

// Every report holds these libraries, so every report carries their licences.
const libraries = Object.values(metafile.outputs)
  .flatMap((output) => Object.entries(output.inputs))
  .filter(([, input]) => input.bytesInOutput)
  .flatMap(([path]) => path.match(/^node_modules\/([^/]+)/)?.[1] ?? []);
const notices = [...new Set(libraries)]
  .sort()
  .map((name) => `${name}: ${readFileSync(`node_modules/${name}/LICENSE`, "utf8").replace(/\s+/g, " ").trim()}`);

for (const file of outputFiles) {
  const text = file.text + (file.path.endsWith(".js") ? `/*!\n${notices.join("\n")}\n*/\n` : "");
  if (!process.argv.includes("--check")) {
    writeFileSync(file.path, text);
  } else if (readFileSync(file.path, "utf8") !== text) {
    console.error(`${basename(file.path)} is stale: run \`make bundle\` and commit the result`);
    process.exitCode = 1;
  }
}
