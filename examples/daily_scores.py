"""Score one day from raw bars, as a job that runs each evening would.

    python daily_scores.py RUN BARS DAY FOLDER

No store is needed. barstore decodes only the history that this day's windows need.
"""

import sys
from pathlib import Path

import barstore

run, bars, day, folder = sys.argv[1:]
try:
    scores = barstore.predict(run, bars, start=day, end=day)
except barstore.BarstoreError as error:  # for example, a holiday or bars that arrive late
    sys.exit(f"no scores for {day}: {error}")

Path(folder).mkdir(parents=True, exist_ok=True)
scores.to_csv(Path(folder, f"{day}.csv"), index=False)
print(scores.nlargest(10, "score").to_string(index=False))
