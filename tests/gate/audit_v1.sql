-- A log of format 1, with made-up content. Every later release must open and verify it, so never regenerate it.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE records (
    seq INTEGER PRIMARY KEY,
    time TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    decided_by TEXT NOT NULL,
    body TEXT NOT NULL,
    hash TEXT NOT NULL
);
INSERT INTO "records" VALUES(3,'2024-01-02T09:00:03.000000Z','sandbox','223119732b1817e82cd2d7e6dc2802cb','223119732b1817e82cd2d7e6dc2802cb','job-1','','{"backend":"scripted","profile":null,"policy":{"memory":1073741824,"cpus":1,"processes":256,"disk":536870912,"max_file_size":536870912,"max_output":10485760,"timeout":30,"lifetime":3600,"max_lifetime":86400,"strict_limits":false,"mounts":[],"paths":null,"preload":[],"packages":null,"modules":null,"commands":null,"allowed_domains":[],"max_connections":10000,"max_transfer":1073741824,"review":"auto","approval_timeout":300},"metadata":{"agent":"ada"},"env":{},"user":"someone","pid":22052}','194f2c4a004aedf40982575cf90cd47f219b022da206bc310e8da4ffe548b683');
INSERT INTO "records" VALUES(4,'2024-01-02T09:00:04.000000Z','question','65568bd8c3eb1cc59d552d35d1122f8b','223119732b1817e82cd2d7e6dc2802cb','job-1','','{"code":"import os; os.remove(''caf\u00e9.txt'')","timeout":30,"metadata":{"agent":"ada"},"findings":[{"line":1,"rule":"delete","severity":"high","message":"`os.remove` deletes files"}],"language":"cell","action":"code"}','c01d44950188636d4e268a0b4669552bd3d1a560a44127c3c69ca6c3e3764db3');
INSERT INTO "records" VALUES(5,'2024-01-02T09:00:05.000000Z','code','65568bd8c3eb1cc59d552d35d1122f8b','223119732b1817e82cd2d7e6dc2802cb','job-1','grace','{"code":"import os; os.remove(''caf\u00e9.txt'')","timeout":30,"metadata":{"agent":"ada"},"findings":[{"line":1,"rule":"delete","severity":"high","message":"`os.remove` deletes files"}],"language":"cell","decision":{"allow":true,"reason":null,"scope":"once"}}','e805a933052f7cc02018a106e50e27c4637ecff352c7f59a5fa053a58bf86293');
INSERT INTO "records" VALUES(6,'2024-01-02T09:00:06.000000Z','outcome','65568bd8c3eb1cc59d552d35d1122f8b','223119732b1817e82cd2d7e6dc2802cb','job-1','','{"outcome":"ok","exit_code":null,"error":null,"stdout":"import os; os.remove(''caf\u00e9.txt'')","stderr":"","results":"","duration":0.0,"cpu_time":0.0,"peak_memory":0,"changed_files":[],"denials":[]}','9882ac1015af7299cb7ed8193bfbeb5d62691b942802e59762b75dc37282d5af');
INSERT INTO "records" VALUES(7,'2024-01-02T09:00:07.000000Z','closed','223119732b1817e82cd2d7e6dc2802cb','223119732b1817e82cd2d7e6dc2802cb','job-1','','{"reason":"closed","detail":""}','80745e64e6c8edebac4c20872b2708acb68e51afa49f8fb4516ce40a4ae09ace');
INSERT INTO "records" VALUES(8,'2024-01-02T09:00:08.000000Z','checkpoint','c48de9c6b84aaaff4e723a5a944505fd','','','someone','{"through": 2, "through_hash": "bbdfd2a458906a8942d7f83dee239533bc36d65bb1c2e6bec34126142c95ef1a", "before": "2024-01-02T09:00:03.000000Z"}','3ece857db315002ed44a409b19063223e864bb07508fe5343d0a708f1ec6d617');
COMMIT;
