%% Erlang's side of the mailbox workloads. Results are checked by matching.
-module(mailbox).
-export([main/1, init/1, handle_call/3, handle_cast/2, start_crasher/1]).

-define(RING, 1000).
-define(SENDERS, 100).

main([Workload, Size, Seconds]) ->
    logger:set_primary_config(level, none),
    Figures = run(list_to_atom(Workload), list_to_integer(Size), list_to_float(Seconds)),
    [io:format("~s ~w~n", [Key, Value]) || {Key, Value} <- Figures],
    halt().

run(one_way, Size, _) ->
    Self = self(),
    Sink = spawn(fun() -> Self ! add(Size, 0) end),
    Began = seconds(),
    times(Size, fun(Number) -> Sink ! Number end),
    true = add(1, 0) =:= total_below(Size),
    rate(Size, Began);
run(ping_pong, Size, _) ->
    Other = spawn(fun echo/0),
    Began = seconds(),
    times(Size, fun(Number) -> Other ! {self(), Number}, Number = next() end),
    rate(Size, Began);
run(ring, Size, _) ->
    Join = fun(_, Onward) -> spawn(fun() -> relay(Onward) end) end,
    First = lists:foldl(Join, self(), lists:seq(2, ?RING)),
    Lap = fun(Done) -> First ! Done * ?RING + 1, true = next() =:= (Done + 1) * ?RING end,
    Laps = max(1, Size div ?RING),
    Lap(0),
    Began = seconds(),
    times(Laps, Lap),
    rate(Laps * ?RING, Began);
run(spawn, Size, _) ->
    Self = self(),
    Began = seconds(),
    times(Size, fun(Number) -> spawn(fun() -> Self ! Number end) end),
    true = add(Size, 0) =:= total_below(Size),
    rate(Size, Began);
run(idle_processes, Size, _) ->
    Before = memory_kib(),
    Pids = [spawn(fun() -> next() ! 1 end) || _ <- lists:seq(1, Size)],
    Kib = (memory_kib() - Before) / Size,
    [Pid ! self() || Pid <- Pids],
    Size = add(Size, 0),
    [{kib, Kib}];
run(fan_in, Size, _) ->
    Self = self(),
    Each = max(1, Size div ?SENDERS),
    Began = seconds(),
    times(?SENDERS, fun(_) -> spawn(fun() -> times(Each, fun(N) -> Self ! N end) end) end),
    true = add(Each * ?SENDERS, 0) =:= total_below(Each) * ?SENDERS,
    rate(Each * ?SENDERS, Began);
run(call, Size, _) ->
    {ok, Server} = gen_server:start(?MODULE, server, []),
    Time = fun(Number) ->
        Began = seconds(),
        true = gen_server:call(Server, Number) =:= Number + 1,
        (seconds() - Began) * 1.0e6
    end,
    Sorted = lists:sort(lists:map(Time, lists:seq(1, Size))),
    [{Key, lists:nth(Size * Rank div 100 + 1, Sorted)} || {Key, Rank} <- [{p50, 50}, {p99, 99}]];
run(selective, Size, Seconds) ->
    Other = spawn(fun echo/0),
    {ok, Server} = gen_server:start(?MODULE, server, []),
    times(Size, fun(_) -> self() ! unmatched end),
    Receive = fun(Number) ->
        Other ! {self(), Number + 1},
        receive Answer when is_integer(Answer) -> Answer end
    end,
    Receives = repeat(Receive, 0, seconds(), Seconds),
    Calls = repeat(fun(Number) -> gen_server:call(Server, Number) end, 0, seconds(), Seconds),
    times(Size, fun(_) -> unmatched = next() end),
    [{receives, Receives}, {calls, Calls}];
run(restarts, Size, _) ->
    {ok, _} = supervisor:start_link(?MODULE, {supervisor, self(), Size}),
    Began = seconds(),
    times(Size, fun(_) -> next() ! crash end),
    true = is_process_alive(next()),
    rate(Size, Began).

init(server) ->
    {ok, none};
init({supervisor, Boss, Size}) ->
    Child = #{id => crasher, start => {?MODULE, start_crasher, [Boss]}},
    {ok, {#{intensity => Size + 1, period => 5}, [Child]}}.

handle_call(Number, _, State) -> {reply, Number + 1, State}.

handle_cast(_, State) -> {noreply, State}.

start_crasher(Boss) -> {ok, spawn_link(fun() -> Boss ! self(), exit(next()) end)}.

next() -> receive Message -> Message end.

add(0, Total) -> Total;
add(Left, Total) -> receive Number -> add(Left - 1, Total + Number) end.

echo() -> receive {Sender, Body} -> Sender ! Body, echo() end.

relay(Onward) -> receive Hops -> Onward ! Hops + 1, relay(Onward) end.

times(0, _) -> ok;
times(Left, Step) -> Step(Left - 1), times(Left - 1, Step).

repeat(Step, Done, Began, Seconds) ->
    true = Step(Done) =:= Done + 1,
    case seconds() - Began of
        Taken when Taken < Seconds -> repeat(Step, Done + 1, Began, Seconds);
        Taken -> (Done + 1) / Taken
    end.

total_below(Count) -> Count * (Count - 1) div 2.

seconds() -> erlang:monotonic_time(nanosecond) / 1.0e9.

rate(Count, Began) -> [{rate, Count / (seconds() - Began)}].

memory_kib() ->
    garbage_collect(),
    Pid = os:getpid(),
    Anonymous = "awk '/RssAnon/ {print $2}' /proc/" ++ Pid ++ "/status 2>/dev/null",
    list_to_integer(string:trim(os:cmd(Anonymous ++ " || ps -o rss= -p " ++ Pid))).
