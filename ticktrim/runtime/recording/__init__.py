"""`serve --record`: the serving thread packs records, and a child process turns them into Parquet files."""
