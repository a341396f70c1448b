"""The same table in each format that an analyst is handed."""

import io

READ_ALL = """
import openpyxl, pandas as pd, pyarrow.parquet, warnings
warnings.filterwarnings("ignore", "The xlrd engine")  # its successor makes pandas warn about every .xlsx file
tables = [pd.read_excel("data/sales.xlsx"), pd.read_excel("data/sales.xls")]
tables += [pd.read_parquet(f"data/{codec}.parquet") for codec in ("snappy", "zstd")]
tables[0].to_excel("output/copy.xlsx")
tables[0].to_parquet("output/copy.parquet")
[(table.town[0], int(table.units.sum())) for table in tables]
"""


def check_opened_in(box):
    import pandas
    import xlwt

    rows = [("town", "units"), ("Zürich", 120), ("Oslo", 180)]
    table = pandas.DataFrame(rows[1:], columns=rows[0])
    table.to_excel(new := io.BytesIO(), index=False)
    sheet = (book := xlwt.Workbook()).add_sheet("Sales")
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    book.save(old := io.BytesIO())
    box.files.write("data/sales.xlsx", new.getvalue())
    box.files.write("data/sales.xls", old.getvalue())
    for codec in ("snappy", "zstd"):
        box.files.write(f"data/{codec}.parquet", table.to_parquet(compression=codec))
    run = box.run_code(READ_ALL)
    assert (run.error, run.stderr, run.denials, run.text) == (None, "", [], str([("Zürich", 300)] * 4))
    assert pandas.read_parquet(io.BytesIO(box.files.read("output/copy.parquet"))).equals(table)
