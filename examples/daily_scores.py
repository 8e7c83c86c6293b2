"""Score one day from raw bars, each evening: python daily_scores.py RUN BARS DAY FOLDER

No store is needed. Only as much history is decoded as that day's windows take.
"""

import sys
from pathlib import Path

import barstore

run, bars, day, folder = sys.argv[1:]
try:
    scores = barstore.predict(run, bars, start=day, end=day)
except barstore.BarstoreError as error:  # such as a holiday, or bars that have not arrived
    sys.exit(f"no scores for {day}: {error}")

Path(folder).mkdir(parents=True, exist_ok=True)
scores.to_csv(Path(folder, f"{day}.csv"), index=False)
print(scores.nlargest(10, "score").to_string(index=False))
