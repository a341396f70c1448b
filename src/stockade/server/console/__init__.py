"""The console: static pages, and the JSON routes that they and `stockade approvals` call.

app                      the routes, and the headers of every answer
web                      what each route shares: reading a request, and refusing one that is forged or not signed in
sessions, throttle       who is signed in
approvals                the queue, whose `ask` is the server's approver
live, history, screens   running sandboxes, the audit log, and desktops' live views
"""
