// The views that draw something of their own, each under its name. Any other is shown as tables.
export { DiffView as diff } from "./diff";
export { HangView as hang } from "./hang";
export { MemoryView as memory } from "./memory";
export { OverviewView as overview } from "./overview";
export { PythonView as python } from "./python";
export { RanksView as ranks } from "./ranks";
export { RooflineView as roofline } from "./roofline";
export { StepsView as steps } from "./steps";
export { TimelineView as timeline } from "./timeline";
export { TrialsView as trials } from "./trials";
