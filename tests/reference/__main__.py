from reference import FOLDER, NAMES, text_of

for name in NAMES:
    (FOLDER / name).write_text(text_of(name))
