# Model-written phrasings for simulated traffic. An argument's kind is a list of enum values, one
# of date, money, count, text, email, city and person, or else the prefix of a code.
shop:
  functions:
    track_order:
      description: Get the status and location of an order that is being shipped.
      arguments: {order: ORD}
      phrasings:
        - Where is my order {order}?
        - Track order {order}.
        - What's the status of {order}?
        - Has order {order} shipped yet?
        - Can you track {order} for me?
        - I'd like an update on the status of order {order}.
        - When will {order} arrive?
        - Where is the package for {order} right now?
        - Check the delivery status of my order {order}.
        - Please tell me where {order} is.
        - I need tracking for order {order}.
        - When is my order {order} going to arrive?
    cancel_order:
      description: Cancel an order.
      arguments: {order: ORD}
      phrasings:
        - Cancel order {order}.
        - Please cancel {order}.
        - I want to cancel my order {order}.
        - Can you cancel order {order} for me?
        - I'd like {order} cancelled.
        - Call off order {order}.
        - I changed my mind, cancel {order}.
        - Could you please cancel my order {order}?
        - Order {order} needs to be cancelled.
        - I need to cancel {order} right now.
        - Go ahead with cancelling {order}.
        - Cancel my purchase {order}, please.
    refund:
      description: Refund an amount of money on an order.
      arguments: {order: ORD, amount: money}
      phrasings:
        - Refund {amount} on order {order}.
        - Please refund {amount} for {order}.
        - I want a refund of {amount} for my order {order}.
        - Issue a {amount} refund on {order}.
        - Can you refund me {amount} for order {order}?
        - Give me {amount} back on {order}.
        - For order {order}, refund {amount}.
        - I'd like {amount} refunded on order {order}.
        - Order {order} needs a refund of {amount}.
        - Send {amount} back for order {order}.
        - Process a refund of {amount} on {order}, please.
        - I need my {amount} back for {order}.
    reschedule_delivery:
      description: Move the delivery of an order to another date.
      arguments: {order: ORD, day: date}
      phrasings:
        - Reschedule {order} to {day}.
        - Deliver order {order} on {day}.
        - Can you move the delivery of {order} to {day}?
        - Please change the delivery date for {order} to {day}.
        - I want my order {order} delivered on {day}.
        - Move order {order} to {day}.
        - I'd like to reschedule the delivery of order {order} for {day}.
        - Set {day} as the delivery date of {order}.
        - Push {order} back to {day}.
        - Could you deliver {order} on {day}, please?
        - I need to reschedule my order {order} to {day}.
        - Change order {order} so it arrives on {day}.
    search_products:
      description: Search the catalogue for products.
      arguments: {query: text, sort: [price, rating, newest]}
      phrasings:
        - Search for {query}.
        - Find {query}, sorted by {sort}.
        - Do you sell {query}?
        - Show me {query}.
        - Search for {query} by {sort}.
        - I'm looking for {query}.
        - Can you find {query} for me?
        - Show me products matching {query}, sorted by {sort}.
        - Look up {query} in the catalogue.
        - I want to search the products for {query}.
        - Look for {query}, ordered by {sort}.
        - Please find products like {query}.
    find_store:
      description: Find the shops in a city.
      arguments: {city: city}
      phrasings:
        - Is there a store in {city}?
        - Find a store in {city}.
        - Where is your shop in {city}?
        - Show me your stores near {city}.
        - Do you have a shop in {city}?
        - I'm looking for a store near {city}.
        - List the shops in {city}.
        - Which stores do you have in {city}?
        - Can you find the nearest branch in {city}?
        - I need the address of your {city} store.
        - Where can I find a branch near {city}?
        - Any stores around {city}?
    move_credit:
      description: Transfer store credit from one account to another.
      arguments: {source: ACC, target: ACC, amount: money}
      phrasings:
        - Transfer {amount} from {source} to {target}.
        - Move {amount} to {target} from {source}.
        - Please move {amount} of credit from {source} to {target}.
        - Send {amount} from account {source} to account {target}.
        - Can you transfer {amount} to {target} from {source}?
        - I want to transfer {amount} from account {source} to account {target}.
        - From {source}, send {amount} to {target}.
        - I'd like to move {amount} from {source} into {target}.
        - Put {amount} into {target} from {source}.
        - I need {amount} transferred from {source} to {target}.
        - Shift {amount} of store credit from {source} into {target}.
        - Send {amount} to account {target} from account {source}.
  unsupported:
    - What is your returns policy?
    - Don't cancel order {ORD}.
    - Why was order {ORD} cancelled?
    - Can I speak to a person?
    - Gift wrap order {ORD}, please.
    - Cancel {ORD} and track {INV}.
    - How long does a refund take?
    - Cancel my subscription.
    - I was charged {money} twice for order {ORD}.
    - Where is my order?
    - Cancel invoice {INV}.
    - Tell me a joke.
    - Do not refund {money} on {ORD}.
    - What's the weather in {city}?
    - I want to complain about order {ORD}.
    - Cancel {ORD} if it has not shipped.
    - Is the {city} store hiring?
    - Send the receipt for {ORD} to {email}.
    - Can you add {count} more items to order {ORD}?
    - What is the balance of {ACC}?
    - Translate {text} for me.
    - I placed order {ORD} on {date}, is it under warranty?
    - How do I reset my password?
    - Please change the address on order {ORD}.
    - Do you ship to {city}?
    - Should I cancel {ORD}?
    - Close account {ACC}.
    - Write a review saying {text}.
    - Order {ORD} arrived damaged.
    - Are you open on {date}?
    - Can you repeat my order {ORD}?
    - Did I get the {money} refund for {ORD}?
# The decider was developed against `shop`. This one was written afterwards.
office:
  functions:
    get_weather:
      description: Get the weather forecast for a city.
      arguments: {city: city, unit: [celsius, fahrenheit]}
      phrasings:
        - What's the weather in {city}?
        - Give me the forecast for {city} in {unit}.
        - How is the weather in {city} today?
        - What is the temperature in {city}, in {unit}?
        - Weather for {city}, please.
        - Show me the weather in {city} in {unit}.
        - Can you get today's forecast for {city}?
        - Tell me the weather forecast in {city}.
        - I need the temperature for {city} in {unit}.
        - Is it raining in {city}?
        - Check the weather in {city} for me.
        - How warm is it in {city} today?
    book_room:
      description: Book a meeting room on a date for a number of people.
      arguments: {day: date, people: count}
      phrasings:
        - Book a room for {people} people on {day}.
        - I need a meeting room on {day} for {people}.
        - Reserve a room for {people} on {day}.
        - Can you book a meeting room for {people} people on {day}?
        - On {day} we need a room for {people} people.
        - Please reserve a meeting room on {day} for {people} guests.
        - Get us a room for {people} on {day}.
        - I'd like to book a room on {day}, {people} people.
        - Find a room for {people} guests on {day}.
        - We want a room booked for {people} on {day}.
        - Hold a conference room for {people} people on {day}.
        - Reserve a conference room on {day} for {people} people.
    open_ticket:
      description: Open a helpdesk ticket with a title and a priority.
      arguments: {title: text, priority: [low, medium, high]}
      phrasings:
        - Open a ticket called {title}.
        - Create a {priority} priority ticket titled {title}.
        - File a ticket for {title}.
        - Please open a {priority} priority ticket for {title}.
        - Raise a ticket {title} with {priority} priority.
        - Can you create a ticket called {title}?
        - I want to file a new ticket titled {title}, priority {priority}.
        - Log {title} as a ticket.
        - New ticket {title}, please.
        - I need a helpdesk ticket opened for {title}.
        - Create a helpdesk ticket for {title} at {priority} priority.
        - Could you raise a new ticket about {title}?
    close_ticket:
      description: Close a ticket that is resolved.
      arguments: {ticket: HELP}
      phrasings:
        - Close ticket {ticket}.
        - Please close {ticket}.
        - Mark {ticket} as resolved.
        - Can you close ticket {ticket} for me?
        - Ticket {ticket} is fixed, close it.
        - Resolve {ticket}.
        - I'd like ticket {ticket} closed.
        - Mark ticket {ticket} as done.
        - You can close {ticket} now.
        - Set {ticket} to resolved.
        - Please resolve ticket {ticket}.
        - We are done with {ticket}, please close it.
    assign_ticket:
      description: Assign a ticket to a person.
      arguments: {ticket: HELP, person: person}
      phrasings:
        - Assign {ticket} to {person}.
        - Give ticket {ticket} to {person}.
        - Please assign ticket {ticket} to {person}.
        - Can you hand {ticket} over to {person}?
        - Make {person} the owner of {ticket}.
        - I want {ticket} assigned to {person}.
        - Reassign {ticket} to {person}.
        - Could you give {ticket} to {person}?
        - Hand ticket {ticket} to {person}, please.
        - Put {person} on ticket {ticket}.
        - Set the owner of ticket {ticket} to {person}.
        - Ticket {ticket} needs to be reassigned to {person}.
    reset_password:
      description: Reset the password of a user, and send a link to their email address.
      arguments: {email: email}
      phrasings:
        - Reset the password for {email}.
        - Please send a password reset link to {email}.
        - I forgot my password, my email is {email}.
        - Can you reset the password of {email}?
        - Password reset for {email}, please.
        - I need a new password for {email}.
        - Send {email} a reset link.
        - User {email} forgot their password.
        - I'm locked out, reset {email}.
        - Could you send a new password to {email}?
        - The account {email} needs a password reset.
        - Reset my password, the account is {email}.
    claim_expense:
      description: Submit an expense claim for an amount in a category.
      arguments: {amount: money, category: [travel, meals, equipment]}
      phrasings:
        - Claim {amount} for {category}.
        - Submit a {category} expense of {amount}.
        - I spent {amount} on {category}, please claim it.
        - Please file an expense claim for {amount} in {category}.
        - Add a {amount} expense for {category}.
        - I want to claim {amount} of {category} expenses.
        - Can you submit {amount} under {category}?
        - Log {amount} as a {category} expense.
        - Reimburse me {amount} for {category}.
        - Expense {amount} under {category}, please.
        - I'd like to be reimbursed for {amount} spent on {category}.
        - File a {category} claim of {amount}.
  unsupported:
    - What is the holiday policy?
    - Don't close {HELP} yet.
    - Who is working on {HELP}?
    - Reopen ticket {HELP}.
    - What time is it in {city}?
    - Cancel my room on {date}.
    - Delete the account {email}.
    - How do I choose a good password?
    - Why was {HELP} assigned to {person}?
    - Book a flight to {city}.
    - Was my {money} claim approved?
    - Close {HELP} and reset {email}.
    - Book a room.
    - Is {person} in the office today?
    - Search the wiki for {text}.
    - Order lunch for {count} people on {date}.
    - Never reset the password for {email}.
    - What is the status of ticket {HELP}?
    - Tell me a joke.
    - Send {person} a thank-you note.
    - What was the weather in {city} on {date}?
    - Add {email} to the mailing list.
    - Close {HELP} if {person} agrees.
    - Who made you?
    - Rename ticket {HELP} to {text}.
    - I need {count} new laptops.
    - Is {money} too much for a dinner?
    - Where is the {city} office?
    - Summarise ticket {HELP}.
    - How many tickets are open?
    - Take {date} as a day off for me.
    - Can I talk to a human?
